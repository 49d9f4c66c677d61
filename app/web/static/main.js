// Sending a message, and the buttons and keys that drive the conversation.

import { hideAlternatives } from "./alternatives.js";
import { call, curlCommand, Interrupted, streamChat, TIMEOUT_MS, Unreachable } from "./api.js";
import { problem, report, reportUntilRecovered } from "./banner.js";
import { Chat } from "./chat.js";
import { copy } from "./clipboard.js";
import { attachments, draft, EMPTY, focusComposer, giveBack, isEmpty, setDraft } from "./composer.js";
import { byId } from "./dom.js";
import { apiKey, buildRequest, closeSettings, showKeyProblem, showModels, showSettings, validateSettings } from "./settings.js";
import { withStorage } from "./storage.js";
import { Strip } from "./strip.js";
import { Turn } from "./turn.js";

const KEY_PAUSE_MS = 400;
const MAKE_ROOM = "delete earlier messages, or start a new chat.";
const scroller = byId("scroller");
const strip = new Strip((error) => (error ? noteOutage(error) : connect()));
const chat = new Chat();
let context = Infinity; // the most tokens that the model takes
let inFlight = null; // the AbortController of the reply being streamed
let following = true; // whether the view keeps to the end of the transcript

/** Stop does not take Send's place, where the second click of a double click would hit it. */
function setInFlight(controller) {
  inFlight = controller;
  if (document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = !controller;
  byId("send").disabled = Boolean(controller);
  byId("transcript").classList.toggle("streaming", Boolean(controller));
}

const canSend = (message) => !inFlight && !isEmpty(message) && validateSettings();

/** Asks for a reply to `message`, as the next turn or as another version of the turn `replaced`. */
async function send(message, replaced = null) {
  const request = buildRequest(chat.messagesFor(message, replaced));
  const turn = new Turn(message, request.n ?? 1);
  const controller = new AbortController();
  chat.add(turn, replaced);
  focusComposer();
  following = true;
  report(null);
  byId("status").textContent = "";
  setInFlight(controller);
  try {
    await receive(turn, request, controller.signal);
    turn.end("Finished");
    byId("status").textContent = "Done";
  } catch (error) {
    const stopped = controller.signal.aborted;
    turn.end(stopped ? "Stopped" : error instanceof Interrupted ? "Interrupted" : "Failed");
    if (!stopped) turn.hint = `${error.message.replace(/\.?$/, ".")} Retry asks for it again.`;
    if (chat.withdraw()) replaced ? replaced.edit(message) : giveBack(message);
    if (!stopped) explain(error);
  } finally {
    chat.save();
    setInFlight(null);
  }
}

async function receive(turn, request, signal) {
  let ranOut = false;
  for await (const chunk of streamChat(request, apiKey(), signal)) {
    if (!turn.started) {
      chat.confirm();
      if (chunk.model !== (request.model ?? byId("model").textContent)) connect();
    }
    turn.add(chunk);
    ranOut ||= chunk.choices.some((choice) => choice.finish_reason === "length");
    if (!ranOut || !chunk.usage) continue;
    const { prompt_tokens: prompt, completion_tokens: generated } = chunk.usage; // of all choices
    const full = prompt + Math.min(generated, request.max_completion_tokens ?? Infinity) >= context;
    turn.hint = full ? `The context of ${context} tokens is full. To go on, ${MAKE_ROOM}` : "For a longer reply, raise Max tokens and retry.";
  }
}

function explain(error) {
  if (error.code === "context_length_exceeded") error.message += ` Shorten the message, ${MAKE_ROOM}`;
  reportUntilRecovered(error);
  if (error.status === 404) connect(); // the adapter has been unloaded
  if (error.status !== 401) return;
  showKeyProblem(error.message);
  showSettings(true);
  byId("key").focus();
}

/** What the buttons of a turn do. While a reply streams, they are hidden. */
const ACTIONS = {
  edit: (turn) => turn.edit(),
  resend(turn, { message, close }) {
    if (!canSend(message)) return;
    close();
    send(message, turn);
  },
  retry: (turn) => canSend(turn.message) && send(turn.message, turn),
  previous: (turn) => switchVersion(turn, -1),
  next: (turn) => switchVersion(turn, 1),
  deleteMessage(turn) {
    chat.deleteMessage(turn);
    focusComposer();
  },
  deleteReply(turn) {
    chat.deleteReply(turn);
    focusComposer();
  },
};

/** The focus moves to the same arrow of the other version, or to the one that leads back. */
function switchVersion(turn, step) {
  following = false;
  const arrows = chat.switchVersion(turn, step).node.querySelectorAll(".versions :enabled");
  arrows[step < 0 ? 0 : arrows.length - 1].focus();
}

function newChat() {
  inFlight?.abort();
  const unanswered = chat.withdraw();
  if (unanswered) giveBack(unanswered.message);
  chat.clear();
  byId("status").textContent = "";
  hideAlternatives();
  report(null);
  focusComposer();
}

/** Copies the request for the message being written, or else for the last one sent. */
function copyCurl() {
  if (!validateSettings()) return;
  const last = isEmpty(draft()) ? chat.turns.at(-1) : null;
  const message = last?.message ?? (isEmpty(draft()) ? { ...EMPTY, text: "Hello" } : draft());
  copy(curlCommand(buildRequest(chat.messagesFor(message, last)), Boolean(apiKey())));
}

/** Asks what the model is, which changes if the server restarts with another. */
async function connect() {
  const tried = apiKey();
  strip.useKey(tried);
  try {
    const response = await call("v1/models", tried, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const { data } = await response.json();
    if (tried !== apiKey()) return;
    const { id, max_model_len: length, architecture } = showModels(data);
    byId("model").textContent = id;
    byId("attach").hidden = !architecture?.input_modalities.includes("image");
    context = length;
    showKeyProblem("");
    if (problem instanceof Unreachable || problem?.status === 401) report(null);
    chat.redraw();
  } catch (error) {
    if (tried !== apiKey()) return;
    byId("model").textContent = error.message;
    if (error.status === 401) showKeyProblem(error.message);
  }
}

function noteOutage(error) {
  const silent = error instanceof Unreachable;
  if (silent || error.status === 401) byId("model").textContent = error.message;
  if (silent && (!problem || problem.isServers)) report(error);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = next === system ? "" : next; // back at the system's theme, follow it again
  withStorage(() => localStorage.setItem("headrace.theme", dataset.theme));
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  await attachments.ready;
  const message = draft();
  if (!canSend(message)) return;
  setDraft(EMPTY);
  send(message);
});
byId("examples").addEventListener("click", ({ target }) => {
  const message = { ...EMPTY, text: target.textContent };
  if (target.matches("button") && canSend(message)) send(message);
});
byId("transcript").addEventListener("action", ({ target, detail }) => {
  const turn = chat.turns.find(({ node }) => node.contains(target));
  ACTIONS[detail.name](turn, detail);
});
byId("transcript").addEventListener("change", () => chat.save());
addEventListener("pagehide", () => chat.save());
byId("markdown").addEventListener("change", () => chat.redraw());
// Escape does one thing: it closes what is open, and only with nothing open stops the reply.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || byId("copy-dialog").open) return;
  if (hideAlternatives() || closeSettings() || byId("settings").contains(event.target)) return;
  inFlight?.abort();
});
let keyTimer;
byId("key").addEventListener("input", () => {
  withStorage(() => sessionStorage.setItem("headrace.key", apiKey()));
  clearTimeout(keyTimer);
  keyTimer = setTimeout(connect, KEY_PAUSE_MS);
});
byId("base").addEventListener("change", connect);
byId("stop").addEventListener("click", () => inFlight?.abort());
byId("new-chat").addEventListener("click", newChat);
byId("copy-curl").addEventListener("click", copyCurl);
byId("undo").addEventListener("click", () => {
  chat.undo();
  focusComposer();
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
giveBack(chat.restore() ?? EMPTY);
connect();
strip.run();
focusComposer();
