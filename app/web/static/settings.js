// The settings panel. A field's name is its name in the request; an empty one is left out.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";

const form = byId("settings");
const toggle = byId("settings-toggle");
const fields = [...form.querySelectorAll("[name]")]; // not the key, which has no name
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export const apiKey = () => byId("key").value.trim();
export const showsMarkdown = () => form.elements.markdown.checked;

/** Offers the models that can chat, and the chosen one's adapters. Returns that model. */
export function showModels(models) {
  const bases = models.filter((model) => !model.parent && !model.alias_of);
  const chatting = bases.filter((model) => model.architecture.output_modalities.includes("text"));
  const names = chatting.map((model) => model.id);
  offer("base", names.length > 1 ? names.map((name) => new Option(name, name)) : []);
  const base = chatting.find((model) => model.id === byId("base").value) ?? chatting[0] ?? models[0];
  const adapters = models.filter((model) => model.parent === base.id).map(({ id }) => new Option(id, id));
  offer("adapter", adapters.length ? [new Option("None", ""), ...adapters] : []);
  return base;
}

/** The choice stays for as long as it is served. */
function offer(id, options) {
  const menu = byId(id);
  const chosen = recall(id);
  menu.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) menu.value = chosen;
  menu.closest("label").hidden = !options.length;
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
  const model = byId("adapter").value || byId("base").value;
  if (model) request.model = model;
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
for (const id of ["base", "adapter"]) byId(id).addEventListener("change", ({ target }) => keep(id, target.value));
form.addEventListener("submit", (event) => event.preventDefault());
toggle.addEventListener("click", () => showSettings(toggle.ariaExpanded !== "true"));
