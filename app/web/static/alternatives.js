// The card that lists what else a token could have been, and the keys that walk through tokens.

import { byId, element } from "./dom.js";
import { tokensOf } from "./passage.js";

const MARGIN = 8;
const SCROLL_KEYS = { ArrowUp: -40, ArrowDown: 40, PageUp: -240, PageDown: 240 }; // pixels
const card = byId("alternatives");
let anchor = null;

/** Returns whether the card was showing. */
export function hideAlternatives() {
  const wasShowing = !card.hidden;
  anchor?.removeAttribute("aria-describedby");
  anchor = null;
  card.hidden = true;
  return wasShowing;
}

function show(span) {
  hideAlternatives();
  if (!tokensOf.has(span)) return;
  anchor = span;
  span.setAttribute("aria-describedby", card.id);
  card.replaceChildren(...tokensOf.get(span).map(ranking));
  card.hidden = false;
  card.scrollTop = 0;
  place();
}

function place() {
  if (!anchor) return;
  const token = anchor.getBoundingClientRect();
  const view = byId("scroller").getBoundingClientRect();
  card.hidden = token.bottom < view.top || token.top > view.bottom;
  const [above, below] = [token.top - MARGIN, innerHeight - token.bottom - MARGIN];
  const fitsBelow = card.scrollHeight + 2 * MARGIN < below || below > above;
  const room = fitsBelow ? below : above;
  // A card that scrolls takes the pointer, and touches its token so that the pointer can reach it.
  const gap = card.classList.toggle("long", card.scrollHeight + 2 * MARGIN > room) ? -1 : MARGIN;
  card.style.maxHeight = `${room - gap}px`;
  card.style.top = `${fitsBelow ? token.bottom + gap : token.top - card.offsetHeight - gap}px`;
  card.style.left = `${Math.max(MARGIN, Math.min(token.left, innerWidth - card.offsetWidth - MARGIN))}px`;
}

function ranking(chosen) {
  const listed = chosen.top_logprobs ?? [];
  const same = listed.find((entry) => entry.token === chosen.token && entry.logprob === chosen.logprob);
  const entries = same ? listed : [...listed, chosen];
  return element("ol", {}, ...entries.map((entry) => row(entry, entry === (same ?? chosen))));
}

function row(entry, isChosen) {
  const percent = 100 * Math.exp(entry.logprob);
  const share = element("span", {}, percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`);
  const item = element("li", {}, element("code", {}, spelling(entry)), share);
  item.style.setProperty("--share", `${percent}%`);
  if (isChosen) item.ariaCurrent = "true";
  return item;
}

/** Makes white space visible, and shows a fragment of a character as its bytes. */
function spelling({ token, bytes }) {
  if (bytes && /[\ufffd\0-\x08\x0b-\x1f\x7f]/.test(token)) {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
  return token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}

/** Scrolls a long card from its token, and returns whether it did. */
function scrollCard(event, pixels) {
  if (event.target !== anchor || card.hidden || !card.classList.contains("long")) return false;
  event.preventDefault();
  card.scrollTop += pixels;
  return true;
}

/** A reply is one tab stop; the arrow keys move it. */
function walk(event) {
  const from = event.target;
  if (event.key in SCROLL_KEYS && scrollCard(event, SCROLL_KEYS[event.key])) return;
  if (!tokensOf.has(from) || event.altKey || event.metaKey) return;
  const spans = [...from.closest(".choice").querySelectorAll(".token")];
  const at = spans.indexOf(from);
  const to = spans[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key]];
  if (!to) return;
  event.preventDefault();
  for (const span of spans) span.tabIndex = span === to ? 0 : -1;
  to.focus();
}

const transcript = byId("transcript");
const showUnder = ({ target }) => {
  if (card.contains(target)) return;
  const span = tokensOf.has(target) ? target : document.activeElement;
  if (span !== anchor) show(span);
};
// Not mouseover: that also fires when streamed text slides under a resting pointer.
document.addEventListener("mousemove", showUnder);
transcript.addEventListener("focusin", ({ target }) => show(target));
transcript.addEventListener("focusout", hideAlternatives);
transcript.addEventListener("keydown", walk);
transcript.addEventListener("wheel", (event) => scrollCard(event, event.deltaY), { passive: false });
card.addEventListener("mousedown", (event) => event.preventDefault()); // the token keeps the focus
byId("scroller").addEventListener("scroll", place);
addEventListener("resize", place);
