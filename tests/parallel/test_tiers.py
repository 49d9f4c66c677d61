"""Blocks and states that leave the ranks and come back."""

import pytest

from headrace import SamplingParams
from headrace.engine.inputs import Caller, Prompt
from tests.architectures import CASES
from tests.engine.ledger import FixedCost
from tests.models.checks import random_ids, save_model, start
from tests.tiers.support import PARAMS, SECRET, answer, ask

pytestmark = pytest.mark.slow

PROMPT = random_ids(70)


def on_ranks(folder, size=2, **options):
    dear = FixedCost(1e-4, 2e-2)  # so that blocks are worth bringing back
    return start(folder, tensor_parallel_size=size, cost=dear, **options)


@pytest.mark.parametrize("case", ["llama", "qwen3.5"])
async def test_the_disk_tier_serves_a_restart_of_the_same_size_only(followers, tmp_path, case):
    save_model(folder := tmp_path / "model", CASES[case][0], **CASES[case][1])
    results = []
    for size in (2, 2, 1):
        with on_ranks(folder, size, kv_cache_dir=tmp_path / "kv") as engine:
            results.append(await ask(engine, PROMPT, params=PARAMS))
    assert [result.prompt.cached_tokens for result in results] == [0, 64, 0]
    assert answer(results[1]) == answer(results[0])


async def test_blocks_cross_from_prefill_ranks_to_decode_ranks(followers, tiny_llama):
    with (
        on_ranks(tiny_llama, kv_role="prefill", kv_transfer_secret=SECRET) as source,
        on_ranks(tiny_llama, kv_role="decode", kv_transfer_secret=SECRET) as sink,
    ):
        expected = await ask(source, PROMPT)
        ticket = await source.offer_blocks(Prompt(PROMPT), "")
        result = await ask(sink, PROMPT, Caller(kv_ticket=ticket))
    assert (answer(result), result.prompt.cached_tokens) == (answer(expected), 64)


async def test_no_rank_exports_the_hidden_states_of_a_blocks_last_holder(followers, tmp_path):
    model_type, settings = CASES["qwen2-late-window"]
    save_model(tmp_path, model_type, **settings)
    with on_ranks(tmp_path, kv_offload_gib=0.001) as engine:
        await ask(engine, PROMPT, params=SamplingParams(max_tokens=1))
        for runner in (engine.core.runner, *followers):
            runner.hidden.table.fill_(1)
        pool, device = engine.core.cache.pool, engine.core.tiers._device
        key = next(key for key in map(pool.key_of, range(pool.total)) if key and key.group)
        assert device.export(key, row := device.new_row())
        hidden = 16 * 64 * 4
        assert not row.reshape(2, -1)[:, :hidden].any()
        assert row.reshape(2, -1)[:, hidden:].any(axis=1).all()
