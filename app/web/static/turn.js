// One exchange: the user's message and, side by side, the choices that answer it.

import { element } from "./dom.js";
import { TokenPainter } from "./tokens.js";

const ENDINGS = { stop: "Finished", length: "Reached the token limit" };
let turnCount = 0;

class Choice {
  text = "";
  #painter = new TokenPainter();
  #answer = element("div", { className: "text", dir: "auto" });
  #ending = element("span", { className: "ending" });
  #thoughts = null;

  constructor(index, group, alone) {
    this.picker = element("input", { type: "radio", name: group, checked: index === 0 });
    const title = alone
      ? element("span", {}, "Assistant")
      : element("label", { title: "The chat goes on from the selected choice" }, this.picker, `Choice ${index + 1}`);
    const heading = element("div", { className: "heading" }, title, this.#ending);
    this.node = element("article", { className: "choice", ariaBusy: "true" }, heading, this.#answer);
  }

  add({ delta, logprobs, finish_reason: reason }) {
    this.#painter.addTokens(logprobs?.content ?? []);
    if (delta.reasoning_content) this.#painter.addText(this.#reasoning(), delta.reasoning_content);
    if (delta.content) {
      this.text += delta.content;
      this.#painter.addText(this.#answer, delta.content);
    }
    if (reason) this.end(ENDINGS[reason] ?? reason);
  }

  /** The first ending stands. */
  end(label) {
    if (this.node.ariaBusy === "false") return;
    this.#painter.finish();
    this.#ending.textContent = label;
    this.node.ariaBusy = "false";
  }

  #reasoning() {
    if (!this.#thoughts) {
      this.#thoughts = element("div", { className: "text", dir: "auto" });
      this.#answer.before(element("details", { open: true }, element("summary", {}, "Reasoning"), this.#thoughts));
    }
    return this.#thoughts;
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

  get started() {
    return this.#firstChunkAt !== null;
  }

  get messages() {
    const picked = this.#choices.find((choice) => choice.picker.checked);
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: picked.text },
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

  /** Once the chat has gone on from a choice, another can no longer be picked. */
  lock() {
    for (const choice of this.#choices) choice.picker.disabled = true;
  }

  #showFigures({ prompt_tokens: prompt, completion_tokens: generated, prompt_tokens_details: details }) {
    const seconds = (performance.now() - this.#sentAt) / 1000;
    const figures = [
      `${prompt} tokens in${details?.cached_tokens ? ` (${details.cached_tokens} cached)` : ""}`,
      `${generated} out`,
      `first after ${Math.round(this.#firstChunkAt - this.#sentAt)} ms`,
      `${Math.round(generated / seconds)} tokens/s`,
    ];
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }
}
