// One exchange: the user's message and, side by side, the choices that answer it.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { Passage } from "./passage.js";
import { TokenMarker } from "./tokens.js";

const ENDINGS = { stop: "Finished", length: "Reached the token limit" };
let turnCount = 0;

class Choice {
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
    if (!this.node.querySelector('.token[tabindex="0"]')) this.node.querySelector(".token")?.setAttribute("tabindex", 0);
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

export class Turn {
  #choices;
  #figures = element("p", { className: "figures" });
  #sentAt = performance.now();
  #firstChunkAt = null;

  constructor(question, count) {
    const group = `turn-${turnCount++}`;
    this.question = question;
    this.#choices = Array.from({ length: count }, (_, index) => new Choice(index, group, count === 1));
    this.node = element(
      "section",
      { className: "turn" },
      element("p", { className: "question", dir: "auto" }, question),
      element("div", { className: "choices" }, ...this.#choices.map((choice) => choice.node)),
      this.#figures,
    );
  }

  static restore({ question, choices, figures }) {
    const turn = new Turn(question, choices.length);
    choices.forEach((choice, index) => turn.#choices[index].restore(choice));
    turn.#firstChunkAt = turn.#sentAt;
    turn.#setFigures(figures);
    return turn;
  }

  stored(withMarks) {
    const choices = this.#choices.map((choice) => choice.stored(withMarks));
    const figures = [...this.#figures.children].map((figure) => figure.textContent);
    return { question: this.question, started: this.started, choices, figures };
  }

  get started() {
    return this.#firstChunkAt !== null;
  }

  get messages() {
    const picked = this.#choices.find((choice) => choice.picker.checked);
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: picked.answer.text },
    ];
  }

  add({ choices, usage }) {
    this.#firstChunkAt ??= performance.now();
    for (const choice of choices) this.#choices[choice.index].add(choice);
    if (usage) this.#showFigures(usage);
  }

  end(label) {
    for (const choice of this.#choices) choice.end(label);
  }

  draw() {
    for (const choice of this.#choices) choice.draw();
  }

  lock(locked) {
    for (const choice of this.#choices) choice.picker.disabled = locked;
  }

  #showFigures({ prompt_tokens: prompt, completion_tokens: generated, prompt_tokens_details: details }) {
    const seconds = (performance.now() - this.#sentAt) / 1000;
    this.#setFigures([
      `${prompt} tokens in${details?.cached_tokens ? ` (${details.cached_tokens} cached)` : ""}`,
      `${generated} out`,
      `first after ${Math.round(this.#firstChunkAt - this.#sentAt)} ms`,
      `${Math.round(generated / seconds)} tokens/s`,
    ]);
  }

  #setFigures(figures) {
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }
}
