// Markdown as elements. The server parses it into a tree whose leaves are ranges of the source,
// and `paint(start, end)` turns those into nodes. So tokens keep their colours, and nothing that a
// model writes is markup.

import { call, TIMEOUT_MS } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element, sleep } from "./dom.js";
import { apiKey } from "./settings.js";

const WINDOW = 65536; // the most characters to send at once
const UNSETTLED = 2; // blocks at the end that more text can still change
let queue = Promise.resolve(); // the whole page sends one text at a time

/** The blocks of a text that grows. Only its unsettled end is sent again. */
export class MarkdownTree {
  blocks = [];
  parsed = 0; // how much of the text they cover
  #settled = 0; // how many of them are final
  #from = 0; // where the others begin

  /** Parses more of `passage.text`, as it is when its turn comes. Throws if there is no way on. */
  advance(passage) {
    const turn = queue.then(() => this.#parse(passage.text));
    // While a reply streams, the pause bounds what one page costs the server.
    queue = turn.then((sent) => passage.streaming && sleep(50 + sent / 100)).catch(() => {});
    return turn;
  }

  async #parse(text) {
    const from = this.#from;
    const body = text.slice(from, from + WINDOW);
    if (from + body.length <= this.parsed) throw new RangeError("One block is longer than the window");
    const options = { method: "POST", body, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const { blocks } = await (await call("playground/markdown", apiKey(), options)).json();
    const offsets = characterOffsets(body, from);
    this.blocks = [...this.blocks.slice(0, this.#settled), ...blocks.map((block) => located(block, offsets))];
    this.parsed = from + body.length;
    if (blocks.length > UNSETTLED) {
      this.#settled = this.blocks.length - UNSETTLED;
      this.#from = text.lastIndexOf("\n", this.blocks[this.#settled].start) + 1;
    }
    return body.length;
  }
}

/** For each byte of a text in UTF-8, where its character stands in the string, plus `from`. */
function characterOffsets(text, from) {
  const offsets = [];
  for (const character of text) {
    const code = character.codePointAt(0);
    const bytes = 1 + (code > 0x7f) + (code > 0x7ff) + (code > 0xffff);
    for (let byte = 0; byte < bytes; byte++) offsets.push(from);
    from += character.length;
  }
  return [...offsets, from];
}

function located(node, offsets) {
  if (Array.isArray(node)) return node.map((byte) => offsets[byte]);
  const children = node.children.map((child) => located(child, offsets));
  return { ...node, start: offsets[node.start], end: offsets[node.end], children };
}

export function drawNode(node, paint) {
  if (Array.isArray(node)) return paint(...node);
  const { tag, detail } = node;
  const children = node.children.flatMap((child) => drawNode(child, paint));
  switch (tag) {
    case "pre":
      return codeBlock(children, detail);
    case "table":
      return element("div", { className: "table" }, element("table", {}, ...children));
    case "th":
    case "td":
      return element(tag, { className: detail ?? "" }, ...children);
    case "ol":
      return element(tag, { start: detail }, ...children);
    // A link shows where it leads, and cannot be followed by a slip of the hand.
    case "link":
      return children;
    case "address":
      return element("span", { className: "address" }, " ", ...children);
    default:
      return element(tag, {}, ...children);
  }
}

function codeBlock(children, language) {
  const code = element("code", {}, ...children);
  const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
  const block = element("div", { className: "code", dir: "ltr" }, copy, element("pre", {}, code));
  block.dataset.language = language;
  return block;
}
