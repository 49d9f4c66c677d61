"""The real server on random weights, over HTTP: its speed, and the same answer under load.

    python -m benchmarks.gpu_http [--shape llama-3.1-8b] [--quantization fp8]

It fails if a seeded request's tokens or logprobs change with the load, or if the server fell back.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.simulated_gpu import made_up_tokenizer
from headrace.app.process.launch import launch
from headrace.app.settings import Settings
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

_START_SECONDS = 300
_PROMPT_IDS = range(256)  # within every shape's vocabulary


def load_random(shape: str, options: EngineOptions) -> Any:
    from benchmarks.gpu import SHAPES  # torch, in the engine's process only
    from benchmarks.gpu_contestants import random_decoder
    from headrace.engine.backends.select import select_backend

    backend = select_backend(options)
    if backend.warnings:
        raise StartupError("; ".join(backend.warnings))
    return random_decoder(SHAPES[shape][0], backend, Path(options.model))


@contextmanager
def serving(load: Any, **settings: Any) -> Iterator[int]:
    """The port of a server in processes of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with made_up_tokenizer() as folder:
        chosen = Settings(
            model=folder, host="127.0.0.1", port=port, log_level="warning", **settings
        )
        server = multiprocessing.get_context("spawn").Process(target=launch, args=(chosen, load))
        server.start()
        try:
            deadline = time.monotonic() + _START_SECONDS
            while server.is_alive() and time.monotonic() < deadline:
                with suppress(OSError, RuntimeError):
                    complete(port, [1], 1)
                    break
                time.sleep(0.5)
            else:
                sys.exit("the server did not start")
            yield port
        finally:
            server.terminate()
            server.join()


def complete(port: int, prompt: list[int], tokens: int, **fields: Any) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "top_p": 0.9, **fields}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {response.read().decode()}")
        return json.load(response)["choices"][0]
    finally:
        connection.close()


def seconds(port: int, length: int, tokens: int, clients: int = 1, rounds: int = 1) -> float:
    """For each client to be answered `rounds` times, each time for a new prompt."""
    prompts = [random.choices(_PROMPT_IDS, k=length) for _ in range(clients * rounds)]
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda prompt: complete(port, prompt, tokens), prompts))
    return time.perf_counter() - started


def changed_answers(port: int, length: int, clients: int) -> int:
    """Of a few seeded requests. The server caches no prefix, so each is computed both times."""

    def ask(seed: int) -> Any:
        rng = random.Random(seed)
        prompt = rng.choices(_PROMPT_IDS, k=rng.randint(1, 8 * length))
        return complete(port, prompt, length // 2, seed=seed, top_k=50, logprobs=5)

    watched = range(0, clients, max(1, clients // 8))
    alone = [ask(seed) for seed in watched]
    with ThreadPoolExecutor(clients) as pool:
        loaded = list(pool.map(ask, range(clients)))
    return sum(answer != loaded[seed] for seed, answer in zip(watched, alone, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and each reply")
    given = parser.parse_args()
    clients, length = given.clients, given.tokens
    settings = {"device": given.device, "quantization": given.quantization, "max_wait": 120}
    load = partial(load_random, given.shape)
    with serving(load, enable_prefix_caching=False, **settings) as port:
        first = statistics.median(seconds(port, length, 1) for _ in range(9))
        whole = statistics.median(seconds(port, length, length) for _ in range(3))
        print(f"1 client: {length / whole:.0f} tokens/s, the first token in {first * 1e3:.1f} ms")
        rate = 4 * clients * length / seconds(port, length, length, clients, rounds=4)
        print(f"{clients} clients: {rate:.0f} tokens/s", flush=True)
        changed = changed_answers(port, length, clients)
    print(f"answers that changed under load: {changed}")
    sys.exit(changed > 0)


if __name__ == "__main__":
    # By its real name, so that the engine's process can import `load_random`.
    from benchmarks import gpu_http

    gpu_http.main()
