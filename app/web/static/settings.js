// The settings panel. A field's name is its name in the request; an empty one is left out.

import { byId } from "./dom.js";

const form = byId("settings");
const toggle = byId("settings-toggle");

export function showSettings(open) {
  toggle.ariaExpanded = String(open);
  document.body.classList.toggle("settings-open", open);
}

/** Points at the first field that is out of range, if there is one. */
export function validateSettings() {
  if (form.checkValidity()) return true;
  showSettings(true);
  return form.reportValidity();
}

export function buildRequest(conversation) {
  const { system, stop, logprobs } = form.elements;
  const preamble = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const request = { messages: [...preamble, ...conversation] };
  for (const field of form.querySelectorAll("[type=number]:enabled")) {
    if (field.value !== "") request[field.name] = field.valueAsNumber;
  }
  const stops = stop.value.split("\n").filter(Boolean);
  if (stops.length) request.stop = stops;
  if (logprobs.checked) request.logprobs = true;
  return { ...request, stream: true, stream_options: { include_usage: true } };
}

function pairSlider(row) {
  const [number, slider] = row.querySelectorAll("input");
  const follow = () => {
    row.classList.toggle("unset", number.value === "");
    if (number.value !== "") slider.value = number.value;
  };
  number.addEventListener("input", follow);
  slider.addEventListener("input", () => {
    number.value = slider.value;
    follow();
  });
  follow();
}

form.querySelectorAll(".slider").forEach(pairSlider);
form.addEventListener("submit", (event) => event.preventDefault());
form.elements.logprobs.addEventListener("change", ({ target }) => {
  form.elements.top_logprobs.disabled = !target.checked;
});
toggle.addEventListener("click", () => showSettings(toggle.ariaExpanded !== "true"));
