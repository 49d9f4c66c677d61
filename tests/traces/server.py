"""`headrace serve` in a process of its own, which can be killed and started again."""

import re
import threading
from collections import Counter
from contextlib import ExitStack

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.batches.processes import headrace
from tests.traces.generator import ADAPTERS, CONTEXT, KEYS, SWAPPED
from tests.traces.patches import make_shortcuts_pay

_COMMON = (
    "--port 0 --device cpu --backend cpu --threads 1 --log-level warning --max-wait 3600 "
    f"--max-model-len {CONTEXT} --served-model-name tiny --public-metrics"
)
_KEY = '[[key]]\nname = "{name}"\nkey = "sk-{name}"\nweight = {weight}\nadmin = true\n'
_NOT_LOAD = ("headrace_kv_tier_used_bytes", "process_")  # gauges that an idle server keeps up


def authorization(key):
    return {"authorization": f"Bearer sk-{key}"}


class Server:
    def __init__(self, model, folder, flags, patches=()):
        folder.mkdir()
        entries = (_KEY.format(name=name, weight=weight) for name, weight in KEYS.items())
        (keys := folder / "keys.toml").write_text("".join(entries))
        self._arguments = ["serve", model, "--keys", keys, "--data-dir", folder / "data", *flags]
        self._patches = patches
        self._counted = Counter()  # by the processes that were killed
        self.log = []  # what they printed once they were ready
        self.kills = 0

    def __enter__(self):
        with ExitStack() as stack:
            launched = headrace(*self._arguments, flags=_COMMON, patches=self._patches)
            self._process = stack.enter_context(launched)
            self.url = self._await_ready_message()
            self._reader = threading.Thread(target=self._read_log, daemon=True)
            self._reader.start()
            stack.callback(self._kill)
            self._http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
            stack.enter_context(self._http)
            self._idle_gauges = {name for name, value in self._gauges().items() if not value}
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def kill_and_restart(self):
        self._counted = self.counters()
        self.kills += 1
        self.__exit__()
        self.__enter__()

    def counters(self):
        """The counters' totals since the first start, summed over their labels."""
        counts = self._counted.copy()
        for sample in self._samples("counter"):
            counts[sample.name] += sample.value
        return counts

    def raised_gauges(self):
        """The gauges that were zero at the start and are not now."""
        gauges = self._gauges()
        return {name: gauges[name] for name in self._idle_gauges if gauges[name]}

    def _gauges(self):
        gauges = Counter(self._http.get("/load", headers=authorization("web")).json())
        for sample in self._samples("gauge"):
            if not sample.name.startswith(_NOT_LOAD):
                gauges[sample.name] += sample.value
        return gauges

    def _samples(self, kind):
        families = text_string_to_metric_families(self._http.get("/metrics").text)
        return [sample for family in families if family.type == kind for sample in family.samples]

    def _await_ready_message(self):
        said = ""
        for line in self._process.output:
            said += line
            if found := re.match(r"curl (http://[\d.:]+)", line):
                return found[1]
        raise AssertionError(f"the server did not start:\n{said}")

    def _read_log(self):
        for line in self._process.output:
            if line.strip():
                self.log.append(line)

    def _kill(self):
        """The output ends once the engine's process, which shares it, has followed the gateway."""
        self._process.kill()
        self._reader.join(60)
        assert not self._reader.is_alive(), "the engine's process outlived the gateway's"


def plain_server(model, adapters, folder):
    """It has no prefix cache and room for everything, and is given one request at a time."""
    flags = "--no-engine-process --no-enable-prefix-caching --kv-cache-tokens 4096 --max-num-seqs 4"
    flags += " --speculative none"
    named = [f"{name}={adapters / name}" for name in ADAPTERS]
    return Server(model, folder, [*flags.split(), "--lora-modules", *named])


def stressed_server(model, adapters, folder, setup, patches=()):
    flags = ["--engine-process" if setup.engine_process else "--no-engine-process"]
    flags += ["--block-size", setup.block_size, "--kv-cache-tokens", setup.kv_cache_tokens]
    flags += ["--max-num-batched-tokens", setup.max_num_batched_tokens]
    flags += ["--max-num-seqs", setup.max_num_seqs, "--max-loras", setup.max_loras]
    drafter = model.with_name("drafter")
    flags += {
        None: [],
        "ngram": ["--speculative", "ngram"],
        "draft": ["--draft-model", model, "--num-speculative-tokens", 3],
        "own": ["--draft-model", drafter] if drafter.exists() else [],
    }[setup.speculation]
    if "host" in setup.tiers:
        flags += ["--kv-offload-gib", 0.002]
    if "disk" in setup.tiers:
        flags += ["--kv-cache-dir", folder / "blocks"]
    named = [f"a={adapters / 'a'}", f"b={adapters / 'b'}", f"{SWAPPED}={adapters / 'c'}"]
    flags += ["--lora-dir", adapters, "--lora-modules", *named]
    return Server(model, folder, flags, [make_shortcuts_pay, *patches])
