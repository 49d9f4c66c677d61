// The settings panel. A field's name is its name in the request; an empty one is left out.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";

const form = byId("settings");
const toggle = byId("settings-toggle");
const fields = [...form.querySelectorAll("[name]")]; // not the key, which has no name
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export const apiKey = () => byId("key").value.trim();
export const showsMarkdown = () => form.elements.markdown.checked;

/** Offers the adapters among the server's models. The choice stays for as long as it is served. */
export function showAdapters(models) {
  const menu = byId("adapter");
  const names = models.filter((model) => model.parent).map((model) => model.id);
  const chosen = recall("adapter");
  menu.replaceChildren(new Option("None", ""), ...names.map((name) => new Option(name, name)));
  menu.value = names.includes(chosen) ? chosen : "";
  menu.closest("label").hidden = !names.length;
}

export function showSettings(open) {
  toggle.ariaExpanded = String(open);
  document.body.classList.toggle("settings-open", open);
}

/** Closes the settings where they cover the chat, and returns whether they did. */
export function closeSettings() {
  const covering = toggle.offsetParent !== null && toggle.ariaExpanded === "true";
  showSettings(false);
  if (covering) toggle.focus();
  return covering;
}

/** Says what is wrong with the key beside its field: on a phone the settings cover the banner. */
export function showKeyProblem(text) {
  byId("key-problem").textContent = text;
  byId("key").ariaInvalid = String(Boolean(text));
}

/** Points at the first field that is out of range, if there is one. */
export function validateSettings() {
  reconcile();
  if (form.checkValidity()) return true;
  showSettings(true);
  return form.reportValidity();
}

export function buildRequest(conversation) {
  const { system, stop, logprobs } = form.elements;
  const preamble = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const request = { messages: [...preamble, ...conversation] };
  if (byId("adapter").value) request.model = byId("adapter").value;
  for (const field of form.querySelectorAll("[type=number]:enabled")) {
    if (field.value !== "") request[field.name] = field.valueAsNumber;
  }
  const stops = stop.value.split("\n").filter(Boolean);
  if (stops.length) request.stop = stops;
  if (logprobs.checked) request.logprobs = true;
  return { ...request, stream: true, stream_options: { include_usage: true } };
}

/** Brings in line the controls that follow others. A browser may refill a form without an event. */
function reconcile() {
  form.elements.top_logprobs.disabled = !form.elements.logprobs.checked;
  for (const row of form.querySelectorAll(".slider")) {
    const [number, slider] = row.querySelectorAll("input");
    row.classList.toggle("unset", number.value === "");
    if (number.value !== "") slider.value = number.value;
  }
}

const kept = recall("settings") ?? {};
for (const field of fields) field[property(field)] = kept[field.name] ?? field[property(field)];
reconcile();

addEventListener("pageshow", reconcile);
form.addEventListener("input", ({ target }) => {
  if (target.type === "range") target.closest(".slider").querySelector("[type=number]").value = target.value;
  reconcile();
  keep("settings", Object.fromEntries(fields.map((field) => [field.name, field[property(field)]])));
});
byId("adapter").addEventListener("change", ({ target }) => keep("adapter", target.value));
form.addEventListener("submit", (event) => event.preventDefault());
toggle.addEventListener("click", () => showSettings(toggle.ariaExpanded !== "true"));
