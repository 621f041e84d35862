// The map of layers by experts. Hue is the tier and strength the heat. Those on disk are also smaller.

import { byId, count, element, setText } from "./dom.js";

const TIERS = {
  v: { name: "vram", label: "VRAM", place: "in VRAM" },
  r: { name: "ram", label: "RAM", place: "in RAM" },
  d: { name: "disk", label: "Disk", place: "on disk" },
};
const SHADES = 16;
/** In CSS pixels. A layer whose experts would be narrower is folded into several lines. */
const [NARROWEST, GUTTER, PREFERRED_HEIGHT] = [3, 24, 288];
const HINT = "Point at an expert, or use the arrow keys.";
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const [canvas, cursor, detail] = ["map", "cursor", "detail"].map(byId);

let layers = [];
/** In the screen's own pixels, so that edges are sharp. */
let grid;
/** The row and the expert. */
let chosen = null;

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const widest = () => Math.max(...layers.map((layer) => layer.tiers.length));

function layOut() {
  const [scale, experts] = [devicePixelRatio, widest()];
  const [left, width] = [GUTTER, canvas.clientWidth].map((length) => Math.round(length * scale));
  const folds = Math.ceil(experts / Math.max(1, Math.floor((width - left) / (NARROWEST * scale))));
  const columns = Math.ceil(experts / folds);
  const pitch = (width - left) / columns;
  const roomy = (PREFERRED_HEIGHT * scale) / (layers.length * folds);
  const line = Math.round(clamp(roomy, NARROWEST * scale, clamp(pitch, 7 * scale, 24 * scale)));
  const row = line * folds + (folds > 1 ? Math.round(scale) : 0);
  return { scale, left, width, folds, columns, pitch, line, row };
}

function box(row, expert) {
  const column = expert % grid.columns;
  const [x, end] = [column, column + 1].map((column) => grid.left + Math.round(column * grid.pitch));
  return [x, row * grid.row + Math.floor(expert / grid.columns) * grid.line, end - x, grid.line];
}

/** From cold to hot, between the style sheet's two colours. */
function shades(style, { name }) {
  const channels = (end) => style.getPropertyValue(`--${name}-${end}`).match(/\w\w/g).map((hex) => parseInt(hex, 16));
  const [cold, hot] = [channels("cold"), channels("hot")];
  const mix = (share) => cold.map((value, channel) => Math.round(value + (hot[channel] - value) * share));
  return Array.from({ length: SHADES }, (_, shade) => `rgb(${mix(shade / (SHADES - 1))})`);
}

/** The heat that gets the strongest shade, in thousandths: a few times the mean. */
function hottest() {
  const mean = ({ heat }) => (heat ? heat.reduce((sum, heat) => sum + heat) / heat.length : 0);
  return clamp(Math.ceil((3 * Math.max(...layers.map(mean))) / 10 - 0.25) * 10, 10, 1000);
}

function draw() {
  if (!layers.length || !canvas.clientWidth) return;
  grid = layOut();
  [canvas.width, canvas.height] = [grid.width, layers.length * grid.row];
  const [context, style, top] = [canvas.getContext("2d"), getComputedStyle(canvas), hottest()];
  const palette = Object.fromEntries(Object.entries(TIERS).map(([key, tier]) => [key, shades(style, tier)]));
  const side = Math.min(grid.pitch, grid.line);
  const gap = side < 5 ? 0 : Math.round(Math.max(1, side / 10));
  const inset = Math.floor((side - gap) / 4);

  layers.forEach(({ tiers, heat }, row) => {
    for (let expert = 0; expert < tiers.length; expert++) {
      const [tier, [x, y, width, height]] = [tiers[expert], box(row, expert)];
      const share = heat ? Math.min(heat[expert] / top, 1) : 0.5;
      const margin = tier === "d" ? inset : 0;
      context.fillStyle = palette[tier][Math.round(share * (SHADES - 1))];
      context.fillRect(x + margin, y + margin, width - gap - 2 * margin, height - gap - 2 * margin);
    }
  });

  const every = Math.ceil((28 * grid.scale) / grid.row);
  Object.assign(context, { fillStyle: style.color, textAlign: "right", textBaseline: "top" });
  context.font = `${10 * grid.scale}px ${style.fontFamily}`;
  layers.forEach(({ layer }, row) => {
    const y = row * grid.row + Math.max(0, (grid.row - 10 * grid.scale) / 2);
    if (row % every === 0 && y + 9 * grid.scale <= canvas.height) context.fillText(layer, grid.left - 6 * grid.scale, y);
  });
  explain(top);
  choose(chosen);
}

function explain(top) {
  const all = layers.map((layer) => layer.tiers).join("");
  const entry = ([key, { name, label }]) => {
    const held = all.split(key).length - 1;
    const ramp = element("i", { className: "ramp" });
    return held ? [element("li", { className: name }, ramp, `${label} `, element("b", {}, count(held)))] : [];
  };
  byId("legend").replaceChildren(...Object.entries(TIERS).flatMap(entry));
  setText(byId("shape"), `${layers.length} layers × ${widest()} experts`);

  const unseen = layers.filter((layer) => !layer.heat).length;
  const notes = [];
  if (unseen < layers.length) {
    const scale = layers.some(({ heat }) => heat?.some(Boolean)) ? `: 0 to ${top / 10}%` : "";
    notes.push(`Shade is the share of recent tokens that chose an expert${scale}.`);
  }
  if (unseen) notes.push("A GPU that holds all its experts does not report its choices, so those have no heat.");
  setText(byId("scale"), notes.join(" "));
}

function choose(place) {
  chosen = place && layers[place[0]]?.tiers[place[1]] ? place : null;
  cursor.hidden = !chosen;
  if (!chosen) return setText(detail, HINT);
  const [[row, expert], { layer, tiers, heat }] = [chosen, layers[chosen[0]]];
  const [left, top, width, height] = box(row, expert).map((length) => `${length / grid.scale}px`);
  Object.assign(cursor.style, { left, top, width, height });
  const use = heat ? `chosen by ${(heat[expert] / 10).toFixed(1)}% of recent tokens` : "heat unknown";
  setText(detail, `Layer ${layer}, expert ${expert}: ${TIERS[tiers[expert]].place}, ${use}`);
}

canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
  const [x, y] = [offsetX * grid.scale - grid.left, offsetY * grid.scale];
  const fold = Math.min(Math.floor((y % grid.row) / grid.line), grid.folds - 1);
  choose(x < 0 ? null : [Math.floor(y / grid.row), fold * grid.columns + Math.floor(x / grid.pitch)]);
};
canvas.onpointerleave = ({ pointerType }) => void (pointerType === "mouse" && choose(null));
// Only the keyboard's choice is read out.
canvas.onfocus = () => {
  detail.ariaLive = "polite";
  choose(chosen ?? [0, 0]);
};
canvas.onblur = () => {
  detail.ariaLive = "off";
  choose(null);
};
canvas.onkeydown = (event) => {
  if (!(event.key in MOVES)) return;
  event.preventDefault();
  const [down, right] = MOVES[event.key].map((step) => (event.shiftKey ? 8 * step : step));
  const row = clamp((chosen?.[0] ?? 0) + down, 0, layers.length - 1);
  choose([row, clamp((chosen?.[1] ?? 0) + right, 0, layers[row].tiers.length - 1)]);
};
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;

export function showMap(current) {
  layers = current;
  byId("experts").hidden = !layers.length;
  draw();
}
