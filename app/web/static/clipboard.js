import { byId, element } from "./dom.js";

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    byId("status").textContent = "Copied";
  } catch {
    // Over plain HTTP, only a page from loopback may use the clipboard.
    byId("copy-text").value = text;
    byId("copy-dialog").showModal();
    byId("copy-text").select();
  }
}

/** Its caption comes from the style sheet, so that selecting a reply does not take it along. */
export function copyButton(label, text) {
  return element("button", { type: "button", className: "copy", ariaLabel: label, onclick: () => copy(text()) });
}

byId("copy-close").addEventListener("click", () => byId("copy-dialog").close());
