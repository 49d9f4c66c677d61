// Lays a stream's tokens over its text. The text is the truth: tokens only colour it. The two
// differ where a character takes several tokens, a stop string is cut, or a special token is hidden.

export class TokenMarker {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // tokens that have not yet completed a character
  #waiting = []; // {text, tokens} whose text has not arrived yet
  #passage = null;
  #at = 0; // where the passage's unmarked text begins

  addTokens(entries) {
    for (const entry of entries) {
      this.#partial.push(entry);
      const bytes = Uint8Array.from(entry.bytes ?? new TextEncoder().encode(entry.token));
      const text = this.#decoder.decode(bytes, { stream: true });
      if (text) this.#waiting.push({ text, tokens: this.#partial.splice(0) });
    }
  }

  addText(passage, text) {
    if (this.#passage !== passage) [this.#passage, this.#at] = [passage, passage.text.length];
    passage.text += text;
    this.#mark(false);
    // Text without a token stays plain, so that one mismatch cannot spoil the rest.
    if (!this.#waiting.length) this.#at = passage.text.length;
  }

  finish() {
    const text = this.#decoder.decode();
    if (text) this.#waiting.push({ text, tokens: this.#partial.splice(0) });
    this.#mark(true);
  }

  #mark(finished) {
    while (this.#waiting.length && this.#at < this.#passage?.text.length) {
      const rest = this.#passage.text.slice(this.#at);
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
      const start = this.#at + (/^ \S/.test(shown) ? 1 : 0);
      this.#at += shown.length;
      this.#passage.marks.push({ start, end: this.#at, tokens });
    }
  }
}
