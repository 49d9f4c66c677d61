// One reply of the model: its reasoning, its answer and how it ended.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { Passage } from "./passage.js";
import { TokenMarker } from "./tokens.js";

const ENDINGS = { stop: "Finished", length: "Out of tokens" };

export class Choice {
  answer = new Passage();
  #thoughts = new Passage();
  #reasoning = element("details", { open: true }, element("summary", {}, "Reasoning"), this.#thoughts.node);
  #marker = new TokenMarker();
  #ending = element("span", { className: "ending" });
  #frame = 0; // the animation frame that will draw what has come

  constructor(index, group, alone) {
    this.picker = element("input", { type: "radio", name: group, checked: index === 0 });
    const title = alone
      ? element("span", {}, "Assistant")
      : element("label", { title: "The chat goes on from the selected choice" }, this.picker, `Choice ${index + 1}`);
    const copy = copyButton("Copy reply", () => this.answer.text);
    const heading = element("div", { className: "heading" }, title, this.#ending, copy);
    this.node = element("article", { className: "choice", ariaBusy: "true" }, heading, this.answer.node);
    // A reply is one tab stop, whichever of its tokens are drawn.
    new MutationObserver(() => {
      if (!this.node.querySelector('.token[tabindex="0"]')) this.node.querySelector(".token")?.setAttribute("tabindex", 0);
    }).observe(this.node, { childList: true, subtree: true });
  }

  add({ delta, logprobs, finish_reason: reason }) {
    this.#marker.addTokens(logprobs?.content ?? []);
    if (delta.reasoning_content) this.#marker.addText(this.#thoughts, delta.reasoning_content);
    if (delta.content) this.#marker.addText(this.answer, delta.content);
    this.#frame ||= requestAnimationFrame(() => this.draw());
    if (reason) this.end(ENDINGS[reason] ?? reason);
  }

  /** The first ending stands. */
  end(label) {
    if (this.node.ariaBusy === "false") return;
    this.#marker.finish();
    this.answer.streaming = this.#thoughts.streaming = false;
    this.draw();
    this.#ending.textContent = label;
    this.node.ariaBusy = "false";
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.#thoughts.text && !this.#reasoning.parentNode) this.answer.node.before(this.#reasoning);
    this.#thoughts.draw();
    this.answer.draw();
  }

  redraw() {
    this.#thoughts.redraw();
    this.answer.redraw();
  }

  stored(withMarks) {
    const [answer, thoughts] = [this.answer, this.#thoughts].map(({ text, marks }) => ({ text, marks: withMarks ? marks : [] }));
    return { answer, thoughts, ending: this.#ending.textContent, picked: this.picker.checked };
  }

  restore({ answer, thoughts, ending, picked }) {
    Object.assign(this.answer, answer);
    Object.assign(this.#thoughts, thoughts);
    this.picker.checked = picked;
    this.end(ending || "Interrupted");
  }
}
