// The live strip: the whole server's load, read from /metrics with the user's key.

import { call, TIMEOUT_MS } from "./api.js";
import { byId, sleep } from "./dom.js";

const PERIOD_MS = 1000;
const TREND_POINTS = 30;
const METRICS = {
  generated: "headrace_generated_tokens_total",
  running: "headrace_running_sequences",
  queued: "headrace_waiting_sequences",
  cache: "headrace_kv_cache_usage_ratio",
};

/** Each metric of Prometheus' text format, summed over its labels. Of ratios, the largest counts. */
function totals(text) {
  const sums = new Map();
  for (const [, name, value] of text.matchAll(/^(\w+)(?:\{.*\})? (\S+)$/gm)) {
    const earlier = sums.get(name) ?? 0;
    sums.set(name, name.endsWith("_ratio") ? Math.max(earlier, Number(value)) : earlier + Number(value));
  }
  return Object.fromEntries(Object.entries(METRICS).map(([field, name]) => [field, sums.get(name) ?? 0]));
}

export class Strip {
  #key = "";
  #refused = false; // a wrong key is tried once, not once a second
  #previous = null;
  #trend = new Array(TREND_POINTS).fill(0);
  #onChange;

  /** `onChange` gets the error when a reading fails, and null when they begin or resume. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  useKey(key) {
    this.#key = key;
    this.#refused = false;
  }

  async run() {
    for (;;) {
      if (document.hidden || this.#refused) this.#previous = null;
      else await this.#poll(this.#key);
      await sleep(PERIOD_MS);
    }
  }

  async #poll(key) {
    try {
      const response = await call("metrics", key, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      this.#show({ ...totals(await response.text()), at: performance.now() });
    } catch (error) {
      this.#refused = error.status === 401 && key === this.#key;
      this.#blank();
      if (key === this.#key) this.#onChange(error);
    }
  }

  #show(now) {
    byId("running").textContent = now.running;
    byId("queued").textContent = now.queued;
    byId("cache").textContent = `${(100 * now.cache).toFixed(now.cache > 0 && now.cache < 0.1 ? 1 : 0)}%`;
    byId("cache-bar").style.width = `${100 * now.cache}%`;
    const before = this.#previous;
    this.#previous = now;
    if (!before || now.generated < before.generated) this.#onChange(null);
    if (!before) return;
    // A restarted server counts from zero again.
    const rate = (1000 * Math.max(0, now.generated - before.generated)) / (now.at - before.at);
    byId("throughput").textContent = Math.round(rate);
    this.#trend = [...this.#trend.slice(1), rate];
    const peak = Math.max(1, ...this.#trend);
    const points = this.#trend.map((value, i) => `${1 + 2 * i},${19 - (18 * value) / peak}`);
    byId("trend").setAttribute("points", points.join(" "));
  }

  #blank() {
    this.#previous = null;
    for (const id of ["throughput", "running", "queued", "cache"]) byId(id).textContent = "–";
    byId("cache-bar").style.width = 0;
    byId("trend").removeAttribute("points");
  }
}
