// Markdown's blocks, for text that arrives in pieces. A finished line is rendered once. The
// unfinished one is rendered as a draft, which is undone when more arrives.

import { element } from "./dom.js";
import { inline } from "./inline.js";

/** Beyond these, marks are text. */
const DEEPEST = 12;
const MOST_COLUMNS = 64;

/** A draft longer than this is redone only when it has grown by a quarter, to keep the work linear. */
const SHORT = 1024;

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,})\s*(\S*)/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const HEADING = /^ {0,3}(#{1,6}) /;

const indentOf = (line) => line.match(/^ */)[0].length;

function cells(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function row(tag, line, aligns) {
  const cell = (text, column) => element(tag, { className: aligns[column] }, inline(text));
  const texts = cells(line);
  // No text is dropped: the last column takes what is left over.
  if (texts.length > aligns.length) texts.push(texts.splice(aligns.length - 1).join(" | "));
  return element("tr", {}, ...texts.map(cell));
}

/** The columns' alignments, if a line of dashes follows a header. */
function alignments(header, line) {
  const dashes = line.includes("|") ? cells(line) : [];
  const fits = dashes.length > 0 && dashes.length <= MOST_COLUMNS;
  if (!fits || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
  if (cells(header).length !== dashes.length) return null;
  return dashes.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "centre" : "right"));
}

function codeBlock(language, code) {
  const caption = element("figcaption", {}, element("span", {}, language));
  // Browsers have a clipboard only for HTTPS and localhost.
  if (navigator.clipboard) {
    const copy = element("button", { type: "button", onblur: () => (copy.textContent = "Copy") }, "Copy");
    copy.onclick = async () => {
      const copied = navigator.clipboard.writeText(code.textContent);
      copy.textContent = await copied.then(() => "Copied", () => "Not allowed");
    };
    caption.append(copy);
  }
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

export class Markdown {
  #root;
  /** The quotes and list items that are open, outermost first. */
  #open = [];
  /** The paragraph, table or code that the next line may continue. */
  #leaf = null;
  #unfinished = "";
  /** What undoes the draft, and its length. */
  #undo = [];
  #drafted = 0;
  /** Shows what came after a long draft. */
  #tail = null;
  /** The element that took the last line's text. */
  #last = null;

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    const [first, ...lines] = text.split("\n");
    this.#unfinished += first;
    if (!lines.length && this.#drafted > SHORT && this.#unfinished.length < this.#drafted * 1.25) {
      this.#tail ??= this.#add(this.#last, element("span"));
      return this.#tail.append(first);
    }
    this.#dropDraft();
    for (const next of lines) {
      this.#line(this.#unfinished);
      this.#unfinished = next;
    }
    const [open, leaf] = [this.#open, this.#leaf];
    this.#undo = [() => ([this.#open, this.#leaf] = [open, leaf])];
    this.#drafted = this.#unfinished.length;
    if (this.#unfinished) this.#line(this.#unfinished);
  }

  end() {
    this.#drafted = 0;
    this.write("");
  }

  #dropDraft() {
    this.#undo.reverse().forEach((undo) => undo());
    this.#tail = null;
  }

  #add(parent, node) {
    this.#undo.push(() => node.remove());
    return (this.#last = parent.appendChild(node));
  }

  get #parent() {
    return this.#open.at(-1)?.node ?? this.#root;
  }

  #line(text) {
    this.#last = this.#root;
    let line = this.#continue(text.replace(/\r$/, ""));
    if (this.#leaf?.fence) return this.#code(line);
    line = this.#enter(line);
    const [leaf, parent] = [this.#leaf, this.#parent];
    this.#leaf = null;
    let found;
    if (!line.trim()) return;
    if ((found = FENCE.exec(line))) {
      this.#leaf = { node: element("code"), indent: found[1].length, fence: found[2] };
      this.#add(parent, codeBlock(found[3], this.#leaf.node));
    } else if (RULE.test(line)) {
      this.#add(parent, element("hr"));
    } else if ((found = HEADING.exec(line))) {
      // The page has the first two levels.
      this.#add(parent, element(`h${Math.min(found[1].length + 2, 6)}`, {}, inline(line.slice(found[0].length))));
    } else if (leaf?.aligns && line.includes("|")) {
      this.#add(leaf.node, row("td", line, leaf.aligns));
      this.#leaf = leaf;
    } else if (leaf?.line && (found = alignments(leaf.line, line))) {
      this.#table(leaf, found);
    } else {
      const node = leaf?.line ? leaf.node : this.#add(parent, element("p"));
      this.#add(node, element("span", { className: "line" }, inline(line.trim())));
      this.#leaf = { node, line };
    }
  }

  /** Closes the quotes and items that a line is not in, and returns it without the others' marks. */
  #continue(line) {
    const inside = ({ least, indent }) => {
      if (!least) return QUOTE.test(line) && ((line = line.replace(QUOTE, "")), true);
      const spaces = indentOf((line = line.replace(/^\t/, "    ")));
      if (spaces < least && line.trim()) return false;
      line = line.slice(Math.min(spaces, indent));
      return true;
    };
    const left = this.#open.findIndex((container) => !inside(container));
    if (left >= 0) [this.#open, this.#leaf] = [this.#open.slice(0, left), null];
    return line;
  }

  /** Opens the quotes and items that a line starts, and returns the rest of it. */
  #enter(line) {
    for (let found; this.#open.length < DEEPEST; line = line.slice(found[0].length)) {
      let container;
      if ((found = QUOTE.exec(line))) {
        container = { node: this.#add(this.#parent, element("blockquote")) };
      } else if (!RULE.test(line) && (found = ITEM.exec(line))) {
        const [mark, spaces, number] = found;
        const [tag, last] = [number ? "ol" : "ul", this.#parent.lastElementChild];
        const list = last?.localName === tag ? last : this.#add(this.#parent, element(tag));
        if (number && list !== last) list.start = number;
        // Models indent by two under any mark.
        container = { node: this.#add(list, element("li")), least: spaces.length + 2, indent: mark.length };
      } else {
        break;
      }
      [this.#open, this.#leaf] = [[...this.#open, container], null];
    }
    return line;
  }

  #code(line) {
    const { node, indent, fence } = this.#leaf;
    const mark = line.trim();
    if (mark.startsWith(fence) && !mark.replaceAll(fence[0], "") && indentOf(line) < indent + 4) {
      this.#leaf = null;
    } else {
      this.#add(node, element("span", { className: "line" }, `${line.slice(Math.min(indent, indentOf(line)))}\n`));
    }
  }

  /** Makes a paragraph's last line the header of a table. */
  #table({ node, line }, aligns) {
    const [header, body] = [node.lastChild, element("tbody")];
    header.remove();
    this.#undo.push(() => node.append(header));
    const table = element("table", {}, element("thead", {}, row("th", line, aligns)), body);
    this.#add(this.#parent, element("div", { className: "table", tabIndex: 0 }, table));
    this.#leaf = { node: body, aligns };
  }
}
