// The turns of a chat as a tree: an edit or a retry is another version, beside the turn that it replaces.

/** A tree never changes, so keeping the one before is all that Undo takes. */
export class Tree {
  /** `parents` maps each turn, oldest first, to the turn before it or null. `last` ends the path shown. */
  constructor(parents = new Map(), last = null) {
    this.parents = parents;
    this.last = last;
  }

  static restore({ parents, last }, turns) {
    const turn = (index) => turns[index] ?? null;
    return new Tree(new Map(parents.map((pair) => pair.map(turn))), turn(last));
  }

  /** With each turn as its index in `turns`. */
  stored(turns) {
    const index = (turn) => turn && turns.indexOf(turn);
    return { parents: [...this.parents].map((pair) => pair.map(index)), last: index(this.last) };
  }

  pathTo(turn) {
    const path = [];
    for (; turn; turn = this.parents.get(turn)) path.unshift(turn);
    return path;
  }

  childrenOf(parent) {
    return [...this.parents.keys()].filter((turn) => this.parents.get(turn) === parent);
  }

  versionsOf(turn) {
    return this.childrenOf(this.parents.get(turn));
  }

  adding(turn, parent) {
    return new Tree(new Map(this.parents).set(turn, parent), turn);
  }

  /** Shows the path through `turn`, and on from it by the newest versions. */
  showing(turn) {
    for (let next; (next = this.childrenOf(turn).at(-1)); ) turn = next;
    return new Tree(this.parents, turn);
  }

  /** What followed `turn` then follows the turn before it. */
  without(turn) {
    return this.#relinked(turn, this.parents.get(turn), [...this.parents].filter(([other]) => other !== turn));
  }

  replacing(turn, replacement) {
    const links = [...this.parents].map(([other, parent]) => [other === turn ? replacement : other, parent]);
    return this.#relinked(turn, replacement, links);
  }

  #relinked(gone, heir, links) {
    const inherit = (turn) => (turn === gone ? heir : turn);
    return new Tree(new Map(links.map(([turn, parent]) => [turn, inherit(parent)]))).showing(inherit(this.last));
  }
}
