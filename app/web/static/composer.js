// The box in which the next message is written. Its draft survives a reload.

import { Attachments } from "./attachments.js";
import { byId } from "./dom.js";
import { submitOnEnter, touchOnly } from "./editor.js";
import { keep, recall } from "./storage.js";

export const EMPTY = { text: "", images: [] };
const field = byId("message");
const kept = recall("draft") ?? EMPTY;
field.value = kept.text;
export const attachments = new Attachments(byId("attachments"), field, kept.images, save);

export const draft = () => ({ text: field.value, images: attachments.images });
export const isEmpty = ({ text, images }) => !text.trim() && !images.length;

/** If the images do not fit, the words still may. */
function save(images) {
  if (!keep("draft", { text: field.value, images })) keep("draft", { text: field.value, images: [] });
}

export function setDraft({ text, images }) {
  field.value = text;
  attachments.images = images;
}

/** A message that got no answer goes back to the composer, ahead of what was typed since. */
export function giveBack({ text, images }) {
  setDraft({ text: [text, field.value].filter(Boolean).join("\n\n"), images: [...images, ...attachments.images] });
}

/** Not on a phone, where the keyboard would cover the reply. */
export function focusComposer() {
  if (!touchOnly.matches) field.focus();
}

submitOnEnter(field);
field.addEventListener("input", () => save(attachments.images));
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attachments.add(target.files);
  target.value = ""; // so that the same file can be chosen again
});

// Anywhere on the page: a file that is dropped and not taken would replace the page.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    byId("composer").classList.toggle("dropping", type === "dragover" && !byId("attach").hidden);
    if (type === "drop" && !event.defaultPrevented) attachments.add(event.dataTransfer.files);
    event.preventDefault();
  });
}
