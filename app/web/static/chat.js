// The conversation, on the page and in the tab's storage.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";
import { Tree } from "./tree.js";
import { Turn } from "./turn.js";

export class Chat {
  #tree = new Tree();
  #undo = null; // {notice, tree} from before something was deleted, until a new reply begins
  #sent = null; // {turn, tree from before it, whether its message is new} until its reply begins

  /** The turns that are shown. */
  get turns() {
    return this.#tree.pathTo(this.#tree.last);
  }

  /** Returns the message that was sent but not yet answered when the page was left, if any. */
  restore() {
    const stored = recall("chat");
    if (stored) {
      const turns = stored.turns.map(Turn.restore);
      this.#tree = Tree.restore(stored.tree, turns);
      this.#undo = stored.undo && { ...stored.undo, tree: Tree.restore(stored.undo.tree, turns) };
    }
    this.#show(this.#tree);
    return stored?.unanswered;
  }

  /** The API's messages for `message`, as the next turn or as another version of `replaced`. */
  messagesFor(message, replaced = null) {
    const messages = [];
    let asked = []; // templates want roles to alternate, so a message with no reply joins the next
    for (const turn of this.#tree.pathTo(this.#parentFor(replaced))) {
      asked.push(turn.message);
      if (turn.reply === undefined) continue;
      messages.push(userMessage(asked), { role: "assistant", content: turn.reply });
      asked = [];
    }
    return [...messages, userMessage([...asked, message])];
  }

  add(turn, replaced = null) {
    this.#sent = { turn, tree: this.#tree, isNew: turn.message !== replaced?.message };
    const grown = this.#tree.adding(turn, this.#parentFor(replaced));
    // A lone message with no reply is not worth keeping as a version.
    const spent = replaced && !this.#sent.isNew && replaced.reply === undefined && !grown.childrenOf(replaced).length;
    this.#show(spent ? grown.without(replaced) : grown);
  }

  /** Keeps the turn that was added last, now that its reply has begun. */
  confirm() {
    this.#sent = this.#undo = null;
  }

  /** Takes back the turn that was added last, unless it was confirmed. Returns it if its message was new. */
  withdraw() {
    const sent = this.#sent;
    this.#sent = null;
    if (sent) this.#show(sent.tree);
    return sent?.isNew ? sent.turn : null;
  }

  switchVersion(turn, step) {
    const versions = this.#tree.versionsOf(turn);
    const other = versions[versions.indexOf(turn) + step];
    this.#show(this.#tree.showing(other));
    return other;
  }

  deleteMessage(turn) {
    this.#delete("The message was deleted.", this.#tree.without(turn));
  }

  deleteReply(turn) {
    this.#delete("The reply was deleted.", this.#tree.replacing(turn, new Turn(turn.message, 0)));
  }

  clear() {
    if (this.#tree.last) this.#delete("The chat was cleared.", new Tree());
  }

  undo() {
    const { tree } = this.#undo;
    this.#undo = null;
    this.#show(tree);
  }

  redraw() {
    for (const turn of this.turns) turn.redraw();
  }

  /** Probabilities take most of the room, so they go first if it runs out. */
  save() {
    const tree = this.#sent?.tree ?? this.#tree;
    const turns = [...new Set([...tree.parents.keys(), ...(this.#undo?.tree.parents.keys() ?? [])])];
    const outline = {
      tree: tree.stored(turns),
      undo: this.#undo && { ...this.#undo, tree: this.#undo.tree.stored(turns) },
      unanswered: this.#sent?.isNew ? this.#sent.turn.message : null,
    };
    const kept = [true, false].some((marks) => keep("chat", { ...outline, turns: turns.map((turn) => turn.stored(marks)) }));
    byId("unsaved").hidden = kept || !this.#tree.last;
  }

  #parentFor(replaced) {
    return replaced ? this.#tree.parents.get(replaced) : this.#tree.last;
  }

  #delete(notice, tree) {
    this.#undo = { notice, tree: this.#tree };
    this.#show(tree);
  }

  #show(tree) {
    this.#tree = tree;
    const transcript = byId("transcript");
    const nodes = this.turns.map((turn) => turn.node);
    for (const node of [...transcript.children]) if (!nodes.includes(node)) node.remove();
    this.turns.forEach((turn, index) => {
      if (transcript.children[index] !== turn.node) {
        transcript.insertBefore(turn.node, transcript.children[index] ?? null);
        turn.redraw();
      }
      const versions = tree.versionsOf(turn);
      turn.showVersion(versions.indexOf(turn), versions.length);
      // Once a message has gone on from a choice, another can no longer be picked.
      turn.lock(turn !== tree.last);
    });
    this.save();
    byId("deleted").hidden = !this.#undo || Boolean(this.#sent);
    byId("deleted-what").textContent = this.#undo?.notice ?? "";
  }
}

function userMessage(asked) {
  const text = asked.map((message) => message.text).filter(Boolean).join("\n\n");
  const images = asked.flatMap((message) => message.images).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, ...(text ? [{ type: "text", text }] : [])] : text };
}
