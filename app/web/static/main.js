// The conversation, and the buttons and keys that drive it.

import { hideAlternatives } from "./alternatives.js";
import { call, curlCommand, streamChat, TIMEOUT_MS, Unreachable } from "./api.js";
import { Chat } from "./chat.js";
import { copy } from "./clipboard.js";
import { byId } from "./dom.js";
import { buildRequest, showAdapters, showSettings, validateSettings } from "./settings.js";
import { keep, recall, withStorage } from "./storage.js";
import { Strip } from "./strip.js";
import { Turn } from "./turn.js";

const KEY_PAUSE_MS = 400;
const message = byId("message");
const scroller = byId("scroller");
const touchOnly = matchMedia("(pointer: coarse)");
const strip = new Strip((error) => (error ? noteOutage(error) : connect()));
const chat = new Chat();
let problem = null; // the error that the banner shows
let inFlight = null; // the AbortController of the reply being streamed
let following = true; // whether the view keeps to the end of the transcript

const key = () => byId("key").value.trim();

function report(error) {
  problem = error;
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

function setDraft(text) {
  message.value = text;
  keep("draft", text);
}

/** A message that got no answer goes back to the composer, ahead of what was typed since. */
function giveBack(question) {
  setDraft([question, message.value].filter(Boolean).join("\n\n"));
}

/** Not on a phone, where the keyboard would cover the reply. */
function focusMessage() {
  if (!touchOnly.matches) message.focus();
}

/** Stop does not take Send's place, where the second click of a double click would hit it. */
function setInFlight(controller) {
  inFlight = controller;
  if (document.activeElement === byId("stop")) focusMessage();
  byId("stop").hidden = !controller;
  byId("send").disabled = Boolean(controller);
}

function requestFor(question, earlier = chat.turns) {
  return buildRequest([...earlier.flatMap((turn) => turn.messages), { role: "user", content: question }]);
}

/** Sends the draft, or an example, which leaves the draft as it is. */
async function send(example = null) {
  const question = example ?? message.value;
  if (inFlight || !question.trim() || !validateSettings()) return;
  const request = requestFor(question);
  const turn = new Turn(question, request.n ?? 1);
  const controller = new AbortController();
  chat.add(turn);
  if (!example) setDraft("");
  focusMessage();
  following = true;
  report(null);
  byId("status").textContent = "";
  setInFlight(controller);
  try {
    for await (const chunk of streamChat(request, key(), controller.signal)) {
      if (!turn.started && chunk.model !== (request.model ?? byId("model").textContent)) connect();
      turn.add(chunk);
    }
    byId("status").textContent = "Done";
  } catch (error) {
    turn.end(controller.signal.aborted ? "Stopped" : "Failed");
    if (!turn.started && chat.withdraw(turn)) giveBack(question);
    if (!controller.signal.aborted) explain(error);
  } finally {
    chat.save();
    setInFlight(null);
  }
}

function explain(error) {
  report(error);
  if (error.status === 404) connect(); // the adapter has been unloaded
  if (error.status !== 401) return;
  showSettings(true);
  byId("key").focus();
}

function newChat() {
  inFlight?.abort();
  const last = chat.turns.at(-1);
  if (last && !last.started && chat.withdraw(last)) giveBack(last.question);
  chat.clear();
  byId("status").textContent = "";
  hideAlternatives();
  report(null);
  focusMessage();
}

/** Copies the request for the message being written, or else for the last one sent. */
function copyCurl() {
  if (!validateSettings()) return;
  const { turns } = chat;
  const request =
    message.value.trim() || !turns.length
      ? requestFor(message.value || "Hello")
      : requestFor(turns.at(-1).question, turns.slice(0, -1));
  copy(curlCommand(request, Boolean(key())));
}

/** Asks for the model's name, which changes if the server restarts with another. */
async function connect() {
  const tried = key();
  strip.useKey(tried);
  try {
    const response = await call("v1/models", tried, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const { data } = await response.json();
    if (tried !== key()) return;
    byId("model").textContent = data[0].id;
    showAdapters(data);
    if (problem instanceof Unreachable || problem?.status === 401) report(null);
  } catch (error) {
    if (tried === key()) byId("model").textContent = error.message;
  }
}

function noteOutage(error) {
  const silent = error instanceof Unreachable;
  if (silent || error.status === 401) byId("model").textContent = error.message;
  if (silent && (!problem || problem instanceof Unreachable)) report(error);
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
  if (target.matches("button")) send(target.textContent);
});
message.addEventListener("input", () => keep("draft", message.value));
byId("transcript").addEventListener("change", () => chat.save());
addEventListener("pagehide", () => chat.save());
byId("markdown").addEventListener("change", () => chat.draw());
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || byId("copy-dialog").open || hideAlternatives()) return;
  showSettings(false);
  inFlight?.abort();
});
let keyTimer;
byId("key").addEventListener("input", () => {
  withStorage(() => sessionStorage.setItem("headrace.key", key()));
  clearTimeout(keyTimer);
  keyTimer = setTimeout(connect, KEY_PAUSE_MS);
});
byId("stop").addEventListener("click", () => inFlight?.abort());
byId("new-chat").addEventListener("click", newChat);
byId("copy-curl").addEventListener("click", copyCurl);
byId("undo").addEventListener("click", () => {
  chat.undoClear();
  focusMessage();
});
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
message.value = recall("draft") ?? "";
giveBack(chat.restore());
connect();
strip.run();
focusMessage();
