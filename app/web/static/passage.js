// A reply's text or reasoning, drawn as Markdown or as it is, with its tokens coloured.

import { Unreachable } from "./api.js";
import { element } from "./dom.js";
import { drawNode, MarkdownTree } from "./markdown.js";
import { showsMarkdown } from "./settings.js";

const LEVEL_FLOORS = [0.8, 0.5, 0.2, 0.05, 0];
const RETRY_MS = 2000;

/** For each coloured span, the logprob entries of the tokens that spell it. */
export const tokensOf = new WeakMap();

export class Passage {
  text = "";
  marks = []; // {start, end, tokens}, in the order of the text
  streaming = true;
  node = element("div", { className: "text", dir: "auto" });
  #tree = new MarkdownTree();
  #stalled = false; // the server did not parse it, so the rest stays as written
  #drawn = []; // {key, node} for each block
  #spans = new Map(); // by range, so that a redrawn block keeps the span under the pointer

  /** Draws all of the text at once. What the server has yet to parse is plain until it has. */
  draw() {
    const focused = document.activeElement;
    const { blocks, parsed } = showsMarkdown() ? this.#tree : { blocks: [], parsed: 0 };
    const coloured = this.marks.at(-1)?.end ?? 0;
    const pending = parsed < this.text.length ? [{ tag: "p", start: parsed, end: this.text.length, children: [] }] : [];
    // The pending text carries on the last block's line, or its code.
    const carriesOn = blocks.length > 0 && (this.text[parsed - 1] !== "\n" || blocks.at(-1).tag === "pre");
    const parts = carriesOn ? blocks : [...blocks, ...pending];
    const keys = parts.map((block, index) => {
      const last = index === parts.length - 1;
      return [block.tag, block.start, block.end, Math.min(block.end, coloured), last && [parsed, this.text.length, coloured]].join();
    });
    const changed = this.#drawn.findIndex(({ key }, index) => key !== keys[index]);
    for (const { node } of changed < 0 ? [] : this.#drawn.splice(changed)) node.remove();
    for (let index = this.#drawn.length; index < parts.length; index++) {
      const node = this.node.appendChild(drawNode(parts[index], (start, end) => this.#paint(start, end)));
      this.#drawn.push({ key: keys[index], node });
      if (index < parts.length - 1) continue;
      const line = [...node.querySelectorAll("pre code, p, li, td, th")].at(-1) ?? node;
      line.append(...this.#paint(parsed, this.text.length));
    }
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    if (pending.length && showsMarkdown()) this.#format();
  }

  /** Draws it, and gives a server that had failed to parse it another try. */
  redraw() {
    this.#stalled = false;
    this.draw();
  }

  async #format() {
    if (this.#stalled || this.node.ariaBusy) return;
    this.node.ariaBusy = "true";
    await this.#tree.advance(this).catch((error) => {
      this.#stalled = true;
      if (error instanceof Unreachable) setTimeout(() => this.redraw(), RETRY_MS);
    });
    this.node.ariaBusy = null;
    this.draw();
  }

  #paint(start, end) {
    const nodes = [];
    for (let at = this.#firstMarkPast(start); start < end && this.marks[at]?.start < end; at++) {
      const mark = this.marks[at];
      const [from, to] = [Math.max(start, mark.start), Math.min(end, mark.end)];
      if (from > start) nodes.push(this.text.slice(start, from));
      nodes.push(this.#span(from, to, mark.tokens));
      start = to;
    }
    return start < end ? [...nodes, this.text.slice(start, end)] : nodes;
  }

  #firstMarkPast(offset) {
    let [low, high] = [0, this.marks.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.marks[middle].end > offset) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  #span(start, end, tokens) {
    const key = `${start},${end}`;
    if (!this.#spans.has(key)) {
      const probability = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
      const span = element("span", { className: "token", tabIndex: -1 }, this.text.slice(start, end));
      span.dataset.level = LEVEL_FLOORS.findIndex((floor) => probability >= floor);
      tokensOf.set(span, tokens);
      this.#spans.set(key, span);
    }
    return this.#spans.get(key);
  }
}
