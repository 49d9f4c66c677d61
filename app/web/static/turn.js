// One exchange: the user's message and, side by side, the choices that answer it.

import { thumbnail } from "./attachments.js";
import { Choice } from "./choice.js";
import { actionButton, element } from "./dom.js";
import { openEditor } from "./editor.js";

let turnCount = 0;

export class Turn {
  #choices;
  #message;
  #version = element("span");
  #previous = actionButton("‹", "Previous version", "previous");
  #next = actionButton("›", "Next version", "next");
  #versions = element("span", { className: "versions" }, this.#previous, this.#version, this.#next);
  #hint = element("p", { className: "hint" });
  #figures = element("p", { className: "figures" });
  #sentAt = performance.now();
  #firstChunkAt = null;

  /** `message` is {text, images}, with images as data URLs. With no choices, its reply was deleted. */
  constructor(message, count) {
    const group = `turn-${turnCount++}`;
    const { text, images } = (this.message = message);
    this.#choices = Array.from({ length: count }, (_, index) => new Choice(index, group, count === 1));
    const [edit, remove] = [actionButton("Edit", "Edit message", "edit"), actionButton("Delete", "Delete message", "deleteMessage")];
    this.#message = element(
      "div",
      { className: "message" },
      element("div", { className: "images" }, ...images.map(thumbnail)),
      element("p", { className: "question", dir: "auto", hidden: !text }, text),
      element("div", { className: "controls" }, this.#versions, edit, remove),
    );
    const controls = [actionButton("Retry", "Retry reply", "retry")];
    if (count) controls.push(actionButton("Delete", "Delete reply", "deleteReply"));
    this.node = element(
      "section",
      { className: "turn" },
      this.#message,
      element("div", { className: "choices" }, ...this.#choices.map((choice) => choice.node)),
      this.#hint,
      element("div", { className: "footer" }, element("div", { className: "controls" }, ...controls), this.#figures),
    );
  }

  static restore({ message, choices, figures, hint }) {
    const turn = new Turn(message, choices.length);
    choices.forEach((choice, index) => turn.#choices[index].restore(choice));
    turn.#firstChunkAt = turn.#sentAt;
    turn.#setFigures(figures);
    const cut = choices.some((choice) => !choice.ending);
    turn.hint = cut ? "The page was left before the reply ended. Retry asks for it again." : hint;
    return turn;
  }

  stored(withMarks) {
    const choices = this.#choices.map((choice) => choice.stored(withMarks));
    const figures = [...this.#figures.children].map((figure) => figure.textContent);
    return { message: this.message, choices, figures, hint: this.#hint.textContent };
  }

  /** Says what to do about a reply that ended early. */
  set hint(text) {
    this.#hint.textContent = text;
  }

  get started() {
    return this.#firstChunkAt !== null;
  }

  /** The text of the selected choice, or undefined if the reply was deleted. */
  get reply() {
    return this.#choices.find((choice) => choice.picker.checked)?.answer.text;
  }

  add({ choices, usage }) {
    this.#firstChunkAt ??= performance.now();
    for (const choice of choices) this.#choices[choice.index].add(choice);
    if (usage) this.#showFigures(usage);
  }

  end(label) {
    for (const choice of this.#choices) choice.end(label);
  }

  redraw() {
    for (const choice of this.#choices) choice.redraw();
  }

  lock(locked) {
    for (const choice of this.#choices) choice.picker.disabled = locked;
  }

  showVersion(index, count) {
    this.#versions.hidden = count < 2;
    this.#version.textContent = `${index + 1}/${count}`;
    this.#previous.disabled = index === 0;
    this.#next.disabled = index === count - 1;
  }

  edit(draft = this.message) {
    openEditor(this.#message, draft);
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
