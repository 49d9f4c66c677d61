// The server's public routes. Paths are relative, so the page also works under a proxy's prefix.

const CHAT = "v1/chat/completions";
const WRONG_KEY = "The API key was not accepted";

export const TIMEOUT_MS = 5000; // for the routes that answer at once

export class ApiError extends Error {
  /** A status of 0 means that the reply had none, or had begun. `wait` is in seconds. */
  constructor(message, status = 0, { code = null, wait = 0 } = {}) {
    super(message);
    Object.assign(this, { status, code, wait });
  }

  /** Whether the fault lies with the server, and not with the request. */
  get isServers() {
    return this.status === 0 || this.status >= 500;
  }
}

/** No answer came at all. */
export class Unreachable extends ApiError {}

/** The stream broke off with no word from the server. A reload of the page looks the same. */
export class Interrupted extends ApiError {}

export async function call(path, key, options = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new ApiError(WRONG_KEY, 401); // no header can carry it
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(({ name }) => {
    throw new Unreachable(name === "TimeoutError" ? "The server is not answering." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError(key ? WRONG_KEY : "Enter an API key in the settings", 401);
  const body = await response.json().catch(() => null);
  const reason = body?.error?.message ?? `The server answered ${response.status}.`;
  const wait = Number(response.headers.get("Retry-After")) || 0;
  const advice = wait ? ` (Try again in ${wait} s.)` : "";
  throw new ApiError(reason + advice, response.status, { code: body?.error?.code, wait });
}

/** Yields the chunks of a streamed chat reply, and throws unless the stream ends as it should. */
export async function* streamChat(request, key, signal) {
  const response = await call(CHAT, key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(request),
    signal,
  });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new Interrupted("The connection closed before the reply was complete.");
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const complete = (unfinished + value).split("\n");
    unfinished = complete.pop();
    yield* complete;
  }
}

/** The key is left to a variable, because commands get pasted into chats and bug reports. */
export function curlCommand(request, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quote(new URL(CHAT, document.baseURI).href)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $HEADRACE_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(request, null, 2))}`,
  ].join(" \\\n  ");
}
