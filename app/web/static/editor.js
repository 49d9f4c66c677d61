// The box in which a message that was sent is written again.

import { Attachments } from "./attachments.js";
import { announce, element } from "./dom.js";

export const touchOnly = matchMedia("(pointer: coarse)");

/** On a touch screen Enter starts a new line, as there is no Shift+Enter. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touchOnly.matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

/** Takes the place of the node `shown`, until it is cancelled or its "resend" action is accepted. */
export function openEditor(shown, { text, images }) {
  const field = element("textarea", { value: text, rows: 1, dir: "auto", ariaLabel: "Edited message" });
  const tray = element("div", { className: "images" });
  const attachments = new Attachments(tray, field, images);
  const close = () => {
    form.replaceWith(shown);
    shown.querySelector("[aria-label='Edit message']").focus();
  };
  const cancel = element("button", { type: "button", onclick: close }, "Cancel");
  const save = element("button", { className: "primary" }, "Save and send");
  const form = element("form", { className: "box editor" }, tray, field, element("div", { className: "actions" }, cancel, save));
  form.onsubmit = async (event) => {
    event.preventDefault();
    await attachments.ready;
    announce(form, "resend", { message: { text: field.value, images: attachments.images }, close });
  };
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation(); // or it would stop a reply too
    close();
  };
  form.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attachments.add(event.dataTransfer.files);
  };
  submitOnEnter(field);
  shown.replaceWith(form);
  field.focus();
}
