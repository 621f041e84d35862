// Markdown within one line: code, emphasis and links, in one pass.

import { element } from "./dom.js";

/** Marks that wait for their other half. Further ones are text, which bounds the nesting. */
const MOST_OPEN = 32;

const MARK = /\\[*_`~|#<>+.!\-[\]]|`+|\*+|_+|~+|!?\[|\]|https?:\/\/(?:[^\s<>()[\]"`*]|\([^\s<>()]*\))+/g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

/** Nothing, unless the address is one of the web's. */
function link(address) {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return null;
  const { href } = new URL(address);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function fill(parent, parts) {
  let text = "";
  for (const part of parts) {
    if (typeof part === "string") {
      text += part;
    } else {
      parent.append(...(text ? [text, part] : [part]));
      text = "";
    }
  }
  if (text) parent.append(text);
  return parent;
}

/** Finds the next run of so many backticks. Places must be asked for in order. */
function backticks(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return (length, from) => {
    const places = runs.get(length) ?? [];
    while (places.at(-1) < from) places.pop();
    return places.at(-1);
  };
}

class Line {
  /** Strings and finished elements. */
  parts = [];
  /** Where in `parts` the marks are that could still open something. */
  #open = [];

  push(mark, opens) {
    if (opens && this.#open.length < MOST_OPEN) this.#open.push(this.parts.length);
    this.parts.push(mark);
  }

  /** The place of the latest open mark that ends with this character. */
  opener(character) {
    return this.#open.findLast((place) => this.parts[place].endsWith(character));
  }

  /** Gives up the open marks from a place on. */
  close(place) {
    this.#open = this.#open.filter((other) => other < place);
  }

  /** Moves all that follows an open mark into `node`, and takes `length` characters off the mark. */
  wrap(place, length, node) {
    this.parts.push(fill(node, this.parts.splice(place + 1)));
    this.parts[place] = this.parts[place].slice(length);
    this.close(this.parts[place] ? place + 1 : place);
  }

  emphasis(run, before = " ", after = " ") {
    const [kind] = run;
    if (kind === "~" ? run.length !== 2 : run.length > 3) return this.push(run);
    // Neither snake_case nor 2*3*4 is emphasis.
    if ((kind === "_" || run === "*") && WORD.test(before) && WORD.test(after)) return this.push(run);
    for (let place; run && before.trim() && (place = this.opener(kind)) !== undefined; ) {
      // In `*a (**b**)*`, the second run opens.
      if (WORD.test(after) && run.length !== this.parts[place].length) break;
      const length = Math.min(run.length, this.parts[place].length, 2);
      this.wrap(place, length, element(kind === "~" ? "del" : length === 2 ? "strong" : "em"));
      run = run.slice(length);
    }
    this.push(run, run && after.trim());
  }
}

export function inline(text) {
  const [line, nextRun] = [new Line(), backticks(text)];
  let at = 0;
  for (let found; (MARK.lastIndex = at), (found = MARK.exec(text)); ) {
    const { 0: mark, index } = found;
    line.push(text.slice(at, index));
    at = index + mark.length;
    if (mark[0] === "\\") {
      // Models write \[ and \] around formulas, which are shown as written.
      line.push("[]".includes(mark[1]) ? mark : mark[1]);
    } else if (mark[0] === "`") {
      const end = nextRun(mark.length, at);
      line.push(end === undefined ? mark : element("code", {}, text.slice(at, end)));
      if (end !== undefined) at = end + mark.length;
    } else if (mark[0] === "h") {
      while (".,:;!?'_~".includes(text[at - 1])) at--;
      const address = text.slice(index, at);
      const node = line.opener("[") === undefined && link(address);
      line.push(node ? fill(node, [address]) : address);
    } else if (mark.endsWith("[")) {
      line.push(mark, true);
    } else if (mark === "]") {
      const place = line.opener("[");
      TARGET.lastIndex = at;
      const target = place !== undefined && TARGET.exec(text);
      const node = target && link(target[1]);
      if (node) {
        // An image becomes a link to it, and is never fetched.
        line.wrap(place, 2, node);
        if (!node.hasChildNodes()) node.append(target[1]);
        at += target[0].length;
      } else {
        if (place !== undefined) line.close(place);
        line.push(mark);
      }
    } else {
      line.emphasis(mark, text[index - 1], text[at]);
    }
  }
  line.push(text.slice(at));
  return fill(document.createDocumentFragment(), line.parts);
}
