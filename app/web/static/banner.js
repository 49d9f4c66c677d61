// The banner above the composer, which shows what went wrong for as long as that holds.

import { ApiError, call, TIMEOUT_MS } from "./api.js";
import { byId, sleep } from "./dom.js";

const READING_SECONDS = 5;
const PERIOD_MS = 1000;

export let problem = null; // the error that it shows

export function report(error) {
  problem = error;
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

/** Reports a request's failure. If the server was at fault or busy, that ends when it is ready. */
export async function reportUntilRecovered(error) {
  report(error);
  if (!(error instanceof ApiError) || !(error.isServers || error.wait)) return;
  await sleep(1000 * Math.max(READING_SECONDS, error.wait));
  while (problem === error && !(await isReady())) await sleep(PERIOD_MS);
  if (problem !== error) return;
  report(null);
  byId("status").textContent = "Ready to try again";
}

function isReady() {
  return call("ready", "", { signal: AbortSignal.timeout(TIMEOUT_MS) }).then(Boolean, () => false);
}
