// Asks for the engine's status while the page can be seen, and for the key when that is refused.

import { hasKey, setKey, status } from "./api.js";
import { startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showMap } from "./map.js";
import { showFigures, showPlan } from "./panels.js";

/** Milliseconds between requests. */
const [BUSY, IDLE] = [300, 2000];

const lock = byId("lock");
let [timer, latest] = [null, 0];

function showState(kind, text) {
  document.body.dataset.state = kind;
  setText(byId("state"), text);
  byId("unlock").hidden = kind !== "locked";
}

/** Returns whether the engine is at work. */
function show(status) {
  const { replies_running: running, replies_waiting: waiting } = status.figures;
  const work = [running && `${running} running`, waiting && `${waiting} waiting`].filter(Boolean).join(", ");
  showState(work ? "busy" : "idle", work || "Idle");
  setText(byId("model"), status.model);
  document.title = `${status.model} · Forebay`;
  showFigures(status.figures);
  showPlan(status);
  showMap(status.layers);
  return Boolean(work);
}

function pollIn(delay) {
  clearTimeout(timer);
  timer = setTimeout(poll, delay, ++latest);
}

async function poll(number) {
  if (document.hidden) return;
  const answer = await status().catch((error) => error);
  if (number !== latest) return;
  if (answer.status === 401) {
    showState("locked", "Locked");
    byId("refused").hidden = !hasKey();
    return lock.showModal();
  }
  lock.close();
  if (answer instanceof Error) showState("lost", `No status: ${answer.message}`);
  pollIn(!(answer instanceof Error) && show(answer) ? BUSY : IDLE);
}

lock.onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  pollIn(0);
};
byId("unlock").onclick = () => lock.showModal();
document.onvisibilitychange = () => pollIn(0);
startChat(() => pollIn(BUSY));
showFigures({});
pollIn(0);
