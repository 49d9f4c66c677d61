// Lays a stream's tokens over its text. The text is the truth: tokens only colour it. The two
// differ where a character takes several tokens, a stop string is cut, or a special token is hidden.

import { element } from "./dom.js";

const LEVEL_FLOORS = [0.8, 0.5, 0.2, 0.05, 0];

/** For each coloured span, the logprob entries of the tokens that spell it. */
export const tokensOf = new WeakMap();

export class TokenPainter {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // tokens that have not yet completed a character
  #waiting = []; // {text, tokens} whose text has not arrived yet
  #unpainted = document.createTextNode("");
  #hasTabStop = false;

  addTokens(entries) {
    for (const entry of entries) {
      this.#partial.push(entry);
      const bytes = Uint8Array.from(entry.bytes ?? new TextEncoder().encode(entry.token));
      const text = this.#decoder.decode(bytes, { stream: true });
      if (text) this.#waiting.push({ text, tokens: this.#partial.splice(0) });
    }
  }

  addText(container, text) {
    if (this.#unpainted.parentNode !== container) this.#startRun(container);
    this.#unpainted.appendData(text);
    this.#paint(false);
    // Text without a token stays plain, so that one mismatch cannot spoil the rest.
    if (this.#unpainted.data && !this.#waiting.length) this.#startRun(container);
  }

  finish() {
    const text = this.#decoder.decode();
    if (text) this.#waiting.push({ text, tokens: this.#partial.splice(0) });
    this.#paint(true);
  }

  #startRun(container) {
    this.#unpainted = container.appendChild(document.createTextNode(""));
  }

  #paint(finished) {
    while (this.#waiting.length && this.#unpainted.data) {
      const rest = this.#unpainted.data;
      const { text, tokens } = this.#waiting[0];
      // Tokenizers and reasoning parsers drop the space that opens a reply.
      let shown = [text, text.trimStart()].find((form) => rest.startsWith(form));
      if (!rest.startsWith(text) && text.startsWith(rest)) {
        if (!finished) return;
        shown = rest;
      }
      this.#waiting.shift();
      if (!shown) continue;
      // The space before a word stays plain: tinted, it would hang off the end of a wrapped line.
      const gap = /^ \S/.test(shown) ? " " : "";
      this.#unpainted.before(gap, this.#span(shown.slice(gap.length), tokens));
      this.#unpainted.deleteData(0, shown.length);
    }
  }

  #span(text, tokens) {
    const probability = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
    const span = element("span", { className: "token", tabIndex: this.#hasTabStop ? -1 : 0 }, text);
    this.#hasTabStop = true;
    span.dataset.level = LEVEL_FLOORS.findIndex((floor) => probability >= floor);
    tokensOf.set(span, tokens);
    return span;
  }
}
