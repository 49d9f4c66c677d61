// The conversation, and the buttons and keys that drive it.

import { hideAlternatives } from "./alternatives.js";
import { call, curlCommand, streamChat } from "./api.js";
import { byId } from "./dom.js";
import { buildRequest, showSettings, validateSettings } from "./settings.js";
import { Strip } from "./strip.js";
import { Turn } from "./turn.js";

const KEY_PAUSE_MS = 400;
const message = byId("message");
const scroller = byId("scroller");
const touchOnly = matchMedia("(pointer: coarse)");
const strip = new Strip();
const turns = [];
let inFlight = null; // the AbortController of the reply being streamed
let following = true; // whether the view keeps to the end of the transcript

const key = () => byId("key").value.trim();

/** A browser that blocks storage throws on any use of it; the page then remembers nothing. */
function withStorage(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

function report(problem) {
  byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
}

/** Not on a phone, where the keyboard would cover the reply. */
function focusMessage() {
  if (!touchOnly.matches) message.focus();
}

function setInFlight(controller) {
  inFlight = controller;
  if (document.activeElement === byId("stop")) focusMessage();
  byId("stop").hidden = !controller;
  byId("send").hidden = Boolean(controller);
}

function requestFor(question, earlier = turns) {
  return buildRequest([...earlier.flatMap((turn) => turn.messages), { role: "user", content: question }]);
}

async function send() {
  if (inFlight || !message.value.trim() || !validateSettings()) return;
  const request = requestFor(message.value);
  const turn = new Turn(message.value, request.n ?? 1);
  const controller = new AbortController();
  const previous = turns.at(-1);
  turns.push(turn);
  byId("transcript").append(turn.node);
  message.value = "";
  focusMessage();
  following = true;
  report("");
  byId("status").textContent = "";
  setInFlight(controller);
  try {
    for await (const chunk of streamChat(request, key(), controller.signal)) turn.add(chunk);
    byId("status").textContent = "Done";
  } catch (error) {
    turn.end(controller.signal.aborted ? "Stopped" : "Failed");
    if (!turn.started) withdraw(turn);
    if (!controller.signal.aborted) explain(error);
  } finally {
    if (turn.started) previous?.lock();
    setInFlight(null);
  }
}

/** A message that got no answer goes back to the composer, ready to be sent again. */
function withdraw(turn) {
  if (turns.at(-1) !== turn) return;
  turns.pop();
  turn.node.remove();
  message.value ||= turn.question;
}

function explain(error) {
  report(error.message);
  if (error.status !== 401) return;
  showSettings(true);
  byId("key").focus();
}

function newChat() {
  inFlight?.abort();
  turns.length = 0;
  byId("transcript").replaceChildren();
  byId("status").textContent = "";
  hideAlternatives();
  report("");
  focusMessage();
}

/** Copies the request for the message being written, or else for the last one sent. */
async function copyCurl() {
  if (!validateSettings()) return;
  const request =
    message.value.trim() || !turns.length
      ? requestFor(message.value || "Hello")
      : requestFor(turns.at(-1).question, turns.slice(0, -1));
  const command = curlCommand(request, Boolean(key()));
  try {
    await navigator.clipboard.writeText(command);
    byId("status").textContent = "Copied";
  } catch {
    // Over plain HTTP, only a page from loopback may use the clipboard.
    byId("curl-text").value = command;
    byId("curl-dialog").showModal();
    byId("curl-text").select();
  }
}

async function connect() {
  const tried = key();
  withStorage(() => sessionStorage.setItem("headrace.key", tried));
  strip.useKey(tried);
  let label;
  try {
    label = (await (await call("v1/models", tried)).json()).data[0].id;
  } catch (error) {
    const refusal = tried ? "The API key was not accepted" : "Enter an API key in the settings";
    label = error.status === 401 ? refusal : error.message;
  }
  if (tried === key()) byId("model").textContent = label;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = next === system ? "" : next; // back at the system's theme, follow it again
  withStorage(() => localStorage.setItem("headrace.theme", dataset.theme));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || touchOnly.matches) return;
  event.preventDefault();
  send();
});
byId("examples").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  message.value = target.textContent;
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || byId("curl-dialog").open || hideAlternatives()) return;
  showSettings(false);
  inFlight?.abort();
});
let keyTimer;
byId("key").addEventListener("input", () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(connect, KEY_PAUSE_MS);
});
byId("stop").addEventListener("click", () => inFlight?.abort());
byId("new-chat").addEventListener("click", newChat);
byId("copy-curl").addEventListener("click", copyCurl);
byId("curl-close").addEventListener("click", () => byId("curl-dialog").close());
byId("theme").addEventListener("click", switchTheme);

// Scrolling up leaves the end of the transcript, and reaching the end again rejoins it.
let lastScrollTop = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastScrollTop);
  lastScrollTop = scroller.scrollTop;
});
new ResizeObserver(() => {
  if (following) scroller.scrollTop = scroller.scrollHeight;
}).observe(byId("transcript"));

document.documentElement.dataset.theme = withStorage(() => localStorage.getItem("headrace.theme")) ?? "";
byId("key").value = withStorage(() => sessionStorage.getItem("headrace.key")) ?? "";
connect();
strip.run();
focusMessage();
