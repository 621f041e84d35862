// The conversation. It lives in this tab only.

import { complete } from "./api.js";
import { byId, count, element, rounded, setText } from "./dom.js";
import { Markdown } from "./markdown.js";

const [scroller, turns, prompt, send] = ["scroller", "turns", "prompt", "send"].map(byId);

/** Changes the conversation, and follows its end unless the reader has scrolled away. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** One reply on the screen. */
class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #unshown = { content: "", reasoning_content: "" };
  #views;
  #summary = element("summary", {}, "Reasoning…");
  #reasoning = element("details", { className: "reasoning", hidden: true }, this.#summary);
  #note = element("p", { className: "note", role: "status" }, "Reading the prompt…");
  #node = element("article", { className: "reply", ariaLabel: "Reply", ariaBusy: "true" }, this.#reasoning);
  #asked = performance.now();
  #first;
  #usage;
  #finish;
  #timer = null;
  #pause = 0;

  constructor() {
    const view = (parent, kind) => new Markdown(parent.appendChild(element("div", { className: `prose ${kind}` })));
    this.#views = { reasoning_content: view(this.#reasoning, "thought"), content: view(this.#node, "answer") };
    this.#node.append(this.#note);
    turns.append(this.#node);
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    this.#finish = choice?.finish_reason ?? this.#finish;
    for (const part in this.#views) {
      const text = choice?.delta[part];
      if (!text) continue;
      this.#first ??= performance.now();
      this.message[part] += text;
      this.#unshown[part] += text;
      this.#timer ??= setTimeout(() => this.#paint(), this.#pause);
    }
  }

  #paint() {
    const started = performance.now();
    following(() => {
      for (const part in this.#views) {
        if (this.#unshown[part]) this.#views[part].write(this.#unshown[part]);
        this.#unshown[part] = "";
      }
      this.#reasoning.hidden = !this.message.reasoning_content;
      if (this.message.content) setText(this.#summary, "Reasoning");
      setText(this.#note, "");
    });
    // Layout grows with the reply, and the engine may want this processor.
    [this.#timer, this.#pause] = [null, Math.max(30, 10 * (performance.now() - started))];
  }

  #figures() {
    const { prompt_tokens: read, completion_tokens: written } = this.#usage;
    const figures = [`${count(read)} tokens in, ${count(written)} out`];
    if (this.#first) {
      const [waited, took] = [this.#first - this.#asked, performance.now() - this.#first];
      figures.push(`first after ${(waited / 1000).toFixed(1)} s`);
      if (written > 1 && took > 100) figures.push(`${rounded(((written - 1) * 1000) / took)} tokens/s`);
    }
    if (this.#finish === "length") figures.push("cut short: the context is full");
    return figures.join(" · ");
  }

  /** Without a `note` or an `error`, it ended by itself. */
  end({ note, error }) {
    note ??= error ? "" : this.#figures();
    clearTimeout(this.#timer);
    this.#paint();
    following(() => {
      Object.values(this.#views).forEach((view) => view.end());
      setText(this.#summary, "Reasoning");
      setText(this.#note, note);
      if (error) this.#node.append(element("p", { className: "error", role: "alert" }, `Failed: ${error}`));
    });
    this.#node.ariaBusy = "false";
  }
}

let history = [];
/** Stops the reply that is under way. */
let running = null;

async function converse(content) {
  const [chat, question] = [history, { role: "user", content }];
  const asked = turns.appendChild(element("article", { className: "question", ariaLabel: "You" }, content));
  const reply = new Reply();
  scroller.scrollTop = scroller.scrollHeight;
  const { signal } = (running = new AbortController());
  send.textContent = "Stop";
  let ending = {};
  try {
    const request = { messages: [...chat, question], reasoning_effort: byId("effort").value || null };
    for await (const chunk of complete(request, signal)) reply.add(chunk);
  } catch (error) {
    ending = signal.aborted ? { note: "Stopped" } : { error: error.message };
  }
  running = null;
  send.textContent = "Send";
  reply.end(ending);
  if (reply.message.content || reply.message.reasoning_content || !(ending.note || ending.error)) {
    chat.push(question, reply.message);
  } else if (chat === history) {
    // A question that got nothing is left out of later prompts, and offered again.
    asked.classList.add("dropped");
    prompt.value ||= content;
  }
}

/** `onAsk` is called as each request leaves. */
export function startChat(onAsk) {
  const submit = () => {
    const content = prompt.value;
    if (running || !content.trim()) return;
    prompt.value = "";
    converse(content);
    onAsk();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else submit();
  };
  prompt.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      submit();
    }
  };
  byId("new").onclick = () => {
    running?.abort();
    history = [];
    turns.replaceChildren();
    prompt.focus();
  };
}
