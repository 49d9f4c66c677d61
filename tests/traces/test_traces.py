"""Random traces against real servers: every reply is the one that the request gets alone.

A test is an architecture and a seed, which together decide the server's flags and the traces.
`TRACE_SEEDS=7` or `TRACE_SEEDS=0-99` gives every architecture those seeds in the slow test.
"""

import os
import random
import zlib
from dataclasses import replace

import pytest

from tests.architectures import CASES
from tests.drafters.cases import DRAFTERS
from tests.traces import patches
from tests.traces.generator import ROOMY_CACHE, TraceGenerator, draw_setup
from tests.traces.models import WITH_IMAGES, save_with_adapters
from tests.traces.player import Player
from tests.traces.server import plain_server, stressed_server

QUICK = [("llama", 2), ("qwen2-late-window", 9), ("qwen3.5", 19)]
LEAST_TRACES = 2  # on one server; the second has a kill
MOST_TRACES = 20  # in which to see all that its flags allow


def seeds_of(architecture):
    """By default one has a tight cache and n-grams, and one a roomy cache and a draft model."""
    if given := os.environ.get("TRACE_SEEDS"):
        first, _, last = given.partition("-")
        return range(int(first), int(last or first) + 1)
    first = 1 + 15 * (zlib.crc32(architecture.encode()) % 4)
    return range(first, first + 2)


@pytest.fixture(scope="module")
def bench(request, tmp_path_factory):
    """An architecture's name, its model and adapters, and its plain server."""
    folder = tmp_path_factory.mktemp("traces")
    files = save_with_adapters(request.param, folder)
    with plain_server(*files, folder / "plain") as plain:
        yield request.param, files, plain


def not_yet_seen(setup, server, player):
    """What these flags should have made happen, and no trace has."""
    counters = ["headrace_cached_tokens_total"]
    counters += ["headrace_preemptions_total"] if setup.kv_cache_tokens < ROOMY_CACHE else []
    counters += ["headrace_accepted_tokens_total"] if setup.speculation else []
    counters += ["headrace_kv_tier_restored_blocks_total"] if setup.tiers else []
    actions = ["replies compared", "hang-ups", "turns of full sessions", "lines of batches"]
    actions += ["swaps", "resets", "cut off by a kill"]
    seen = server.counters() + player.seen
    return [name for name in counters + actions if not seen[name]]


async def play_traces(bench, seed, folder, *, faults=(), patience=60, **flags):
    architecture, files, plain = bench
    rng = random.Random(f"{architecture} {seed}")
    setup = replace(draw_setup(rng, seed), **flags)
    generator = TraceGenerator(rng, with_images=architecture in WITH_IMAGES)
    with stressed_server(*files, folder / "server", setup, faults) as server:
        player = Player(server, plain, patience)
        try:
            for number in range(1, MOST_TRACES + 1):
                await player.play(generator.trace(kill=number % 3 == 2))
                if number >= LEAST_TRACES and not not_yet_seen(setup, server, player):
                    break
            assert not not_yet_seen(setup, server, player)
        except Exception as error:
            test = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            error.add_note(f"in trace {number} of seed {seed}, with {setup}")
            error.add_note(f"the server logged: {''.join(server.log) or 'nothing'}")
            error.add_note(f"to replay: TRACE_SEEDS={seed} pytest -m '' '{test}'")
            raise
        print(f"{number} traces, {setup}: {dict(player.seen)}")


@pytest.mark.parametrize(("bench", "seed"), QUICK, indirect=["bench"])
async def test_a_few_traces(bench, seed, tmp_path):
    await play_traces(bench, seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bench", "seed"),
    [(name, seed) for name in (*CASES, *WITH_IMAGES) for seed in seeds_of(name)],
    indirect=["bench"],
)
async def test_every_architecture(bench, seed, tmp_path):
    await play_traces(bench, seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bench", "seed"),
    [(name, seed) for name in DRAFTERS for seed in seeds_of(name)],
    indirect=["bench"],
)
async def test_every_drafter(bench, seed, tmp_path):
    await play_traces(bench, seed, tmp_path, speculation="own")


@pytest.mark.slow
@pytest.mark.parametrize("bench", ["llama"], indirect=True)
async def test_with_the_engine_in_its_own_process(bench, tmp_path):
    """That process imports torch anew, and takes no patches: hence one test, without tiers."""
    await play_traces(bench, 4, tmp_path, engine_process=True)


@pytest.mark.slow
@pytest.mark.parametrize("bench", ["llama"], indirect=True)
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (patches.ignore_adapters_in_block_hashes, "differs from the plain server's"),
        (patches.leak_blocks, "did not return to zero.*used_blocks"),
    ],
)
async def test_a_planted_fault_is_caught(bench, fault, complaint, tmp_path):
    with pytest.raises(AssertionError, match=f"(?s){complaint}.*to replay: TRACE_SEEDS=0 "):
        await play_traces(bench, 0, tmp_path, faults=[fault], patience=15)
