// Speeds, hit rates and the memory plan.

import { byId, count, element, rounded, setText, size } from "./dom.js";

const speed = (tokens) => [rounded(tokens), "tokens/s"];
const percent = (share) => [(share * 100).toFixed(1), "%"];
const flow = (bytes) => `${size(bytes)}/s`.split(" ");

function tile(label, value, spell) {
  const [number, unit] = value === undefined ? ["–", ""] : spell(value);
  const figure = element("dd", {}, number, " ", element("small", {}, unit));
  return element("div", { className: "card" }, element("dt", {}, label), figure);
}

export function showFigures(figures) {
  const rates = figures.expert_hit_rate;
  byId("figures").replaceChildren(
    tile("Decode", figures.decode_tokens_per_second, speed),
    tile("Prefill", figures.prefill_tokens_per_second, speed),
    ...(figures.expert_hits_total?.vram === undefined ? [] : [tile("Hits in VRAM", rates?.vram, percent)]),
    tile("Hits in RAM", rates?.ram, percent),
    tile("Read from disk", figures.checkpoint_read_bytes_per_second, flow),
  );
}

function budget(place, overhead, { peak_bytes: peak, budget_bytes: limit }, bytes) {
  const parts = [
    ["cache", "Expert cache", bytes.expert_cache],
    ["weights", "Other weights", bytes.weights],
    ["state", "State", bytes.state],
    ["scratch", "Scratch", bytes.scratch + bytes.prefill_scratch],
  ];
  parts.push(["rest", overhead, parts.reduce((rest, [, , bytes]) => rest - bytes, peak)]);
  const [bar, key] = [element("div", { className: "bar" }), element("ul")];
  for (const [className, label, bytes] of parts.filter(([, , bytes]) => bytes > 0)) {
    bar.appendChild(element("i", { className })).style.width = `${(100 * bytes) / limit}%`;
    key.append(element("li", {}, element("i", { className }), `${label} `, element("b", {}, size(bytes))));
  }
  const title = element("p", {}, element("b", {}, place), ` at most ${size(peak)} of ${size(limit)}`);
  return element("div", { className: `budget ${place.toLowerCase()}` }, title, bar, key);
}

export function showPlan({ plan, plan_text: text }) {
  byId("memory").hidden = !plan;
  if (!plan || text === byId("plan").textContent) return;
  setText(byId("plan"), text);
  setText(byId("setup"), `${plan.device} · ${plan.precision} · context ${count(plan.context)}`);
  const vram = plan.vram ? [budget("VRAM", "Driver", plan.vram, plan.vram.bytes)] : [];
  byId("budgets").replaceChildren(...vram, budget("RAM", plan.vram?.unified ? "Process and VRAM" : "Process", plan, plan.ram_bytes));
}
