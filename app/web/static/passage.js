// A reply's text or reasoning, drawn as Markdown or as it is, with its tokens coloured.

import { element } from "./dom.js";
import { parseMarkdown } from "./markdown.js";
import { showsMarkdown } from "./settings.js";

const LEVEL_FLOORS = [0.8, 0.5, 0.2, 0.05, 0];

/** For each coloured span, the logprob entries of the tokens that spell it. */
export const tokensOf = new WeakMap();

export class Passage {
  text = "";
  marks = []; // {start, end, tokens}, in the order of the text
  node = element("div", { className: "text", dir: "auto" });
  #drawn = []; // {key, node} for each block
  #spans = new Map(); // by range, so that a redrawn block keeps the span under the pointer

  draw() {
    const focused = document.activeElement;
    const paint = (start, end) => this.#paint(start, end);
    const { length } = this.text;
    const whole = { start: 0, end: length, draw: () => element("p", {}, ...paint(0, length)) };
    const markdown = showsMarkdown();
    const blocks = markdown ? parseMarkdown(this.text, paint) : [whole];
    const coloured = this.marks.at(-1)?.end ?? 0;
    const keys = blocks.map(({ start, end }) => [markdown, start, end, Math.min(end, coloured)].join());
    const changed = this.#drawn.findIndex(({ key }, index) => key !== keys[index]);
    for (const { node } of changed < 0 ? [] : this.#drawn.splice(changed)) node.remove();
    for (let index = this.#drawn.length; index < blocks.length; index++) {
      this.#drawn.push({ key: keys[index], node: this.node.appendChild(blocks[index].draw()) });
    }
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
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
