"""Every kind of model and weights on the native kernels: through the disk, and between workers."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import httpx
import pytest
from gguf import GGMLQuantizationType as Type

from headrace.engine.inputs import Caller, Prompt
from tests.app.live import wait_until
from tests.architectures import CASES, save_uneven
from tests.batches.processes import headrace
from tests.lora.adapters import save_adapter
from tests.models.checks import GREEDY, random_ids, refusal, save_model, start
from tests.models.gguf_files import convert
from tests.models.ouro import save_ouro
from tests.models.pictures import file_of, noise, save_idefics
from tests.models.quantization.writers import awq, save_quantized
from tests.models.test_vision import prompt_of
from tests.tiers.support import SECRET, answer, ask, block_files

pytestmark = pytest.mark.slow


def save_served_adapter(folder):
    save_model(folder / "base", "llama")
    save_adapter(folder / "base", folder)


MODELS = {
    **{name: partial(save_uneven, name=name) for name in CASES},
    "looped": save_ouro,
    "images": save_idefics,
    "awq": lambda folder: save_quantized(folder, awq()),
    "adapter": save_served_adapter,
}


def start_eager(folder, **options):
    """These models compute more quickly than a disk reads."""
    engine = start(folder, **options)
    for tier in engine.core.tiers.tiers:
        tier.meter.seconds = 0
    return engine


@pytest.mark.parametrize("kind", MODELS)
async def test_the_same_bits_after_a_restart_and_a_transfer(tmp_path, kind):
    (folder := tmp_path / "model").mkdir()
    MODELS[kind](folder)
    options = {"kv_cache_dir": tmp_path / "kv", "kv_transfer_secret": SECRET}
    with start_eager(folder, **options) as engine:
        prompt = (
            prompt_of(engine, file_of(noise(0))) if kind == "images" else Prompt(random_ids(70))
        )
        cold = await ask(engine, prompt, params=GREEDY)
    with (
        start_eager(folder, kv_role="prefill", **options) as prefill,
        start(folder, kv_role="decode", kv_transfer_secret=SECRET) as decode,
    ):
        restored = await ask(prefill, prompt, params=GREEDY)
        caller = Caller(kv_ticket=await prefill.offer_blocks(prompt))
        moved = await ask(decode, prompt, caller, GREEDY)
    assert answer(cold) == answer(restored) == answer(moved)
    full_blocks = (len(prompt.token_ids) - 1) // 16 * 16
    assert restored.prompt.cached_tokens == moved.prompt.cached_tokens == full_blocks > 0


def test_every_split_of_a_gguf_file_is_in_the_fingerprint(tmp_path):
    model = save_model(tmp_path / "plain", "llama", hidden_size=128, intermediate_size=128)
    convert(model, "llama", lambda _: Type.Q8_0).write(tmp_path / "m.gguf", split_max_tensors=12)
    first, last = sorted(tmp_path.glob("m-*.gguf"))

    def cached_tokens():
        with start_eager(first, kv_cache_dir=tmp_path / "kv") as engine:
            return engine.generate([random_ids(70)], GREEDY)[0].prompt.cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 64]
    data = bytearray(last.read_bytes())
    data[-100] ^= 1
    last.write_bytes(data)
    assert cached_tokens() == 0


async def test_an_adapters_blocks_go_by_its_contents(tiny_llama, tmp_path):
    first, second = (save_adapter(tiny_llama, tmp_path / f"{seed}", seed) for seed in (1, 2))

    async def run(name, **adapters):
        options = {"kv_cache_dir": tmp_path / "kv", "lora_modules": adapters or None}
        with start_eager(tiny_llama, **options) as engine:
            result = await ask(engine, random_ids(70), params=replace(GREEDY, adapter=name))
        return result.prompt.cached_tokens, answer(result)

    (_, base), (cached, adapted) = await run(None), await run("a", a=first)
    assert cached == 0
    assert await run("renamed", other=second, renamed=first) == (64, adapted)
    assert (await run("a", a=second))[0] == 0
    assert await run(None, a=first) == (64, base)


def test_a_model_without_a_prefix_cache_is_refused(tmp_path):
    save_ouro(tmp_path)
    assert "need a prefix cache" in refusal(tmp_path, loop_kv="shared", kv_offload_gib=0.01)


def test_a_server_that_is_killed_in_mid_reply_has_written_its_prompt(tmp_path):
    save_model(model := tmp_path / "model", "llama", hidden_size=512, intermediate_size=2048)
    body = {"prompt": random_ids(1000), "temperature": 0, "logprobs": 1, "ignore_eos": True}

    @contextmanager
    def server():
        with headrace("serve", model, "--port", 0, "--kv-cache-dir", tmp_path / "kv") as process:
            urls = (re.search(r"http://[\d.:]+", text) for text in process.output)
            with httpx.Client(base_url=next(filter(None, urls))[0], trust_env=False) as http:
                yield http

    def complete(http):
        reply = http.post("/v1/completions", json=body, timeout=60).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with ExitStack() as replies, server() as http:
        long = body | {"stream": True, "max_tokens": 1000}
        replies.enter_context(
            httpx.stream(
                "POST", f"{http.base_url}/v1/completions", json=long, timeout=60, trust_env=False
            )
        )
        wait_until(lambda: len(block_files(tmp_path / "kv")) > 1000 // 16)
    with server() as http:
        cached, restored = complete(http)
        assert http.post("/reset_prefix_cache").json() == {"success": True}
        assert block_files(tmp_path / "kv") == []
        assert (cached, complete(http)) == (992, (0, restored))
