// The turns of the conversation, on the page and in the tab's storage.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";
import { Turn } from "./turn.js";

export class Chat {
  turns = [];
  #cleared = []; // the turns that "New chat" took away, until a new reply begins

  /** Returns the message that was sent but not yet answered when the page was left. */
  restore() {
    const { turns = [], cleared = [] } = recall("chat") ?? {};
    const unanswered = turns.at(-1)?.started === false ? turns.pop().question : "";
    this.turns = turns.map(Turn.restore);
    this.#cleared = cleared.map(Turn.restore);
    this.#changed();
    return unanswered;
  }

  add(turn) {
    this.turns.push(turn);
    this.#changed();
  }

  /** Returns whether it was there. */
  withdraw(turn) {
    if (this.turns.at(-1) !== turn) return false;
    this.turns.pop();
    this.#changed();
    return true;
  }

  clear() {
    if (this.turns.length) this.#cleared = this.turns.splice(0);
    this.#changed();
  }

  undoClear() {
    this.turns = this.#cleared.splice(0);
    this.#changed();
  }

  draw() {
    for (const turn of [...this.turns, ...this.#cleared]) turn.draw();
  }

  /** Probabilities take most of the room, so they go first if it runs out. */
  save() {
    if (this.turns.some((turn) => turn.started)) this.#cleared = [];
    const kept = [true, false].some((marks) => {
      const stored = (turns) => turns.map((turn) => turn.stored(marks));
      return keep("chat", { turns: stored(this.turns), cleared: stored(this.#cleared) });
    });
    byId("unsaved").hidden = kept || !this.turns.length;
  }

  #changed() {
    const transcript = byId("transcript");
    const nodes = this.turns.map((turn) => turn.node);
    for (const node of [...transcript.children]) if (!nodes.includes(node)) node.remove();
    transcript.append(...nodes.slice(transcript.children.length));
    // Once a message has gone on from a choice, another can no longer be picked.
    for (const turn of this.turns) turn.lock(turn !== this.turns.at(-1));
    this.save();
    byId("cleared").hidden = this.turns.length > 0 || !this.#cleared.length;
  }
}
