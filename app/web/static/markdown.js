// Markdown as elements. Every piece of text is a range of the source, which `paint(start, end)`
// turns into nodes, so tokens keep their colours and nothing that a model writes is markup.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

const DEEPEST = 8; // of lists and quotes
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const CELL = /(?:\\.|[^|\\])+/g;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_|#~>])/,
    /(?<!`)(?<ticks>`+)(?<code>[^`].*?)(?<!`)\k<ticks>(?!`)/,
    /(?<![\w*])\*\*(?<strong>\S(?:.*?\S)??\*?)\*\*/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<mark>(?![\w*])/,
    /~~(?<del>\S(?:.*?\S)??)~~/,
    /(?<![\w\]])!?\[(?<label>[^[\]]+)\]\((?<address>[^\s()]+)\)/,
  ]
    .map((form) => form.source)
    .join("|"),
  "dg",
);

// A line is {text, start}: what is left of it inside its list or quote, and where that begins.
const rest = ({ text, start }, count) => ({ text: text.slice(count), start: start + count });
const endOf = ({ text, start }) => start + text.length;
const isBlank = (line) => !line.text.trim();
const indentOf = (line) => /^ */.exec(line.text)[0].length;
const outdent = (line, count) => rest(line, Math.min(count, indentOf(line)));

/** The top-level blocks, each {start, end, draw()}, so that a stream redraws only what changed. */
export function parseMarkdown(source, paint) {
  let start = 0;
  const lines = source.split("\n").map((text) => {
    start += text.length + 1;
    return { text, start: start - text.length - 1 };
  });
  return new Parser(paint).blocks(lines, 0);
}

class Parser {
  #paint;

  constructor(paint) {
    this.#paint = paint;
  }

  blocks(lines, depth) {
    const found = [];
    for (let at = 0; at < lines.length; ) {
      if (isBlank(lines[at])) {
        at += 1;
        continue;
      }
      const [next, draw] = this.#block(lines, at, depth) ?? this.#paragraph(lines, at, depth);
      found.push({ start: lines[at].start, end: endOf(lines[next - 1]), draw });
      at = next;
    }
    return found;
  }

  /** The index of the line after the block that starts here, and how to draw it. */
  #block(lines, at, depth) {
    const line = lines[at];
    const heading = HEADING.exec(line.text);
    if (FENCE.test(line.text)) return this.#code(lines, at);
    if (RULE.test(line.text)) return [at + 1, () => element("hr")];
    if (heading) {
      const tag = `h${Math.min(6, heading[1].length + 2)}`; // below the page's own
      return [at + 1, () => element(tag, {}, ...this.#inline(rest(line, heading[0].length)))];
    }
    if (depth < DEEPEST && QUOTE.test(line.text)) return this.#quote(lines, at, depth);
    if (depth < DEEPEST && ITEM.test(line.text)) return this.#list(lines, at, depth);
    if (line.text.includes("|") && TABLE_RULE.test(lines[at + 1]?.text ?? "")) return this.#table(lines, at);
    return null;
  }

  #paragraph(lines, at, depth) {
    const next = runEnd(lines, at + 1, (line, index) => !isBlank(line) && !this.#block(lines, index, depth));
    return [next, () => element("p", {}, ...this.#joined(lines.slice(at, next), (line) => this.#inline(line)))];
  }

  /** A fence that has not closed yet runs to the end. */
  #code(lines, at) {
    const [, indent, fence, language] = FENCE.exec(lines[at].text);
    const closing = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
    const end = runEnd(lines, at + 1, (line) => !closing.test(line.text));
    const body = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
    const draw = () => {
      const code = element("code", {}, ...this.#joined(body, (line) => this.#paint(line.start, endOf(line))));
      const copy = copyButton("Copy code", () => code.textContent);
      const block = element("div", { className: "code", dir: "ltr" }, copy, element("pre", {}, code));
      block.dataset.language = language;
      return block;
    };
    return [Math.min(end + 1, lines.length), draw];
  }

  #quote(lines, at, depth) {
    const next = runEnd(lines, at, (line) => QUOTE.test(line.text));
    const inner = lines.slice(at, next).map((line) => rest(line, QUOTE.exec(line.text)[0].length));
    return [next, () => element("blockquote", {}, ...this.#nested(inner, depth))];
  }

  #list(lines, at, depth) {
    const [, indent, first] = ITEM.exec(lines[at].text);
    const items = [];
    for (let item; (item = ITEM.exec(lines[at]?.text ?? "")) && !item[2] === !first; ) {
      const next = runEnd(lines, at + 1, (line) => isBlank(line) || indentOf(line) > indent.length + 1);
      const more = lines.slice(at + 1, next).map((line) => outdent(line, item[0].length));
      items.push({ number: item[2], lines: [rest(lines[at], item[0].length), ...more] });
      at = next;
    }
    const draw = ({ number, lines: inner }) => element("li", number ? { value: number } : {}, ...this.#nested(inner, depth));
    return [at, () => element(first ? "ol" : "ul", {}, ...items.map(draw))];
  }

  #table(lines, at) {
    const next = runEnd(lines, at + 2, (line) => line.text.includes("|"));
    const row = (line, tag) => {
      const { text, start } = outdent(line, Infinity);
      const cells = [...text.trimEnd().matchAll(CELL)].map((cell) => ({ text: cell[0], start: start + cell.index }));
      return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...this.#inline(cell))));
    };
    const draw = () => {
      const rows = [row(lines[at], "th"), ...lines.slice(at + 2, next).map((line) => row(line, "td"))];
      return element("div", { className: "table" }, element("table", {}, ...rows));
    };
    return [next, draw];
  }

  #nested(lines, depth) {
    return this.blocks(lines, depth + 1).map((block) => block.draw());
  }

  #joined(lines, draw) {
    return lines.flatMap((line, index) => {
      const lineBreak = index + 1 < lines.length ? this.#paint(endOf(line), endOf(line) + 1) : [];
      return [...draw(line), ...lineBreak];
    });
  }

  #inline({ text, start }) {
    const nodes = [];
    let done = 0;
    for (const match of text.matchAll(INLINE)) {
      const has = (name) => match.groups[name] !== undefined;
      const part = (name) => ({ text: match.groups[name], start: start + match.indices.groups[name][0] });
      const plain = (name) => this.#paint(part(name).start, endOf(part(name)));
      nodes.push(...this.#paint(start + done, start + match.index));
      const style = ["strong", "em", "del"].find(has);
      if (style) nodes.push(element(style, {}, ...this.#inline(part(style))));
      else if (has("code")) nodes.push(element("code", {}, ...plain("code")));
      else if (has("escaped")) nodes.push(...plain("escaped"));
      // A link shows where it leads, and cannot be followed by a slip of the hand.
      else nodes.push(...this.#inline(part("label")), element("span", { className: "address" }, " (", ...plain("address"), ")"));
      done = match.index + match[0].length;
    }
    return [...nodes, ...this.#paint(start + done, start + text.length)];
  }
}

function runEnd(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}
