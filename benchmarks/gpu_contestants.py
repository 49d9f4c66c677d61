"""The engine and transformers' continuous batching, on random weights, behind one interface."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from benchmarks.made_up import RandomCheckpoint
from headrace.engine.backends.base import Backend
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.registry import plan_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams

Generate = Callable[[list[list[int]], int], list[list[float]]]
"""Prompts and a number of new tokens, to the `perf_counter` time of each prompt's every token."""

_CONTEXT = 4096
_ROPE_THETA = 500_000.0


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def body_parameters(self) -> int:
        widths = 2 * self.hidden + 2 * self.kv_width + 3 * self.intermediate
        return self.layers * self.hidden * widths


@contextmanager
def headrace(shape: Shape, backend: Backend, **options: Any) -> Iterator[Generate]:
    with tempfile.TemporaryDirectory() as folder:
        _save_tokenizer(shape, Path(folder))
        engine = Engine(random_decoder(shape, backend, Path(folder)), max_wait=600, **options)

    async def generate(prompts: list[list[int]], new_tokens: int) -> list[list[float]]:
        params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        times: list[list[float]] = [[] for _ in prompts]
        async with await engine.submit(prompts, params) as generation:
            async for output in generation:
                times[output.index] += [time.perf_counter()] * len(output.token_ids)
        await engine.idle()
        return times

    with engine:
        yield lambda prompts, new_tokens: asyncio.run(generate(prompts, new_tokens))


@contextmanager
def continuous_batching(shape: Shape, device: torch.device, seconds: float) -> Iterator[Generate]:
    """With transformers' own defaults. Raises `TimeoutError` once `seconds` have passed."""
    deadline = time.monotonic() + seconds
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=_CONTEXT,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    settings = {"generation_config": transformers.GenerationConfig(eos_token_id=-1)}
    if device.type == "cpu":  # left alone, it would take most of the host's memory
        small = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=256)
        settings["continuous_batching_config"] = small

    with model.continuous_batching_context_manager(**settings, timeout=5) as manager:

        def generate(prompts: list[list[int]], new_tokens: int) -> list[list[float]]:
            manager.add_requests(prompts, max_new_tokens=new_tokens, record_timestamps=True)
            times: list[list[float]] = []
            while len(times) < len(prompts):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not done after {seconds:.0f} s")
                if (result := manager.get_result(timeout=1)) is None:
                    if not manager.is_running():
                        raise RuntimeError("its generation thread died")
                elif result.error:
                    raise RuntimeError(result.error)
                elif result.is_finished():
                    times.append(result.timestamps)
            return times

        yield generate


def _save_tokenizer(shape: Shape, folder: Path) -> None:
    """Every id has a text, so that the engine pays for detokenizing as it would in service."""
    tokenizer = Tokenizer(models.BPE({f"t{index}": index for index in range(shape.vocab)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def random_decoder(shape: Shape, ops: Backend, folder: Path) -> Decoder:
    config = {
        "model_type": "llama",
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": _CONTEXT,
        "rope_theta": _ROPE_THETA,
    }
    checkpoint = RandomCheckpoint(folder, config, ops.device, ops.dtype)
    return Decoder(plan_model(config).plan, checkpoint, ops, EngineOptions(model=str(folder)))
