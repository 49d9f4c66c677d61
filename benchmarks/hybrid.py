"""Times a hybrid model on the CPU: its recurrence's share of a prefill, and its prefix cache.

Without --model it makes up a checkpoint in the shape of Qwen3.5-0.8B, but for a small vocabulary.

    python -m benchmarks.hybrid
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

from benchmarks.made_up import save_random
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.frontend.engine import Engine
from headrace.engine.params import SamplingParams

HIDDEN, MLP, VOCABULARY, END_OF_TURN = 1024, 3584, 8192, 0
HEADS, KV_HEADS, DELTA_HEADS = 8, 2, 16
MESSAGE_TOKENS = REPLY_TOKENS = 50


def make_up_checkpoint(folder: Path, layers: int) -> None:
    config = {
        "model_type": "qwen3_5_text",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "linear_num_value_heads": DELTA_HEADS,
        "tie_word_embeddings": True,
        "eos_token_id": END_OF_TURN,
    }
    save_random(folder, config)


async def ask(engine: Engine, name: str, prompt: list[int], tokens: int) -> tuple[float, list[int]]:
    """Prints a row. Returns the seconds to the first token, and the reply."""
    backend = engine.core.runner.backend
    assert isinstance(backend, CpuBackend)
    backend.machine.take_profile()
    began = time.perf_counter()
    generation = await engine.submit(
        [prompt], SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0)
    )
    await generation.started()
    seconds = time.perf_counter() - began
    share = backend.machine.take_profile()["recur"] / seconds
    (result,) = await generation.results()
    figures = f"{len(prompt)} | {result.prompt.cached_tokens} | {seconds:.2f} | {share:.1%}"
    print(f"| {name} | {figures} |", flush=True)
    return seconds, result.outputs[0].token_ids


async def converse(engine: Engine, length: int) -> None:
    draw, end = random.Random(0), min(engine.info.eos_token_ids)
    words = sorted(set(range(engine.info.vocab_size)) - engine.info.eos_token_ids)

    def message(tokens: int) -> list[int]:
        return [*draw.choices(words, k=tokens - 1), end]

    print("| request | prompt tokens | cached | first token, s | of that, the recurrence |")
    print("| --- | --- | --- | --- | --- |")
    system = message(length // 2)
    first = system + message(length - len(system))
    _, reply = await ask(engine, "first turn", first, REPLY_TOKENS)
    second = first + reply + message(MESSAGE_TOKENS)
    warm, warm_reply = await ask(engine, "second turn", second, 8)
    await ask(engine, "same system prompt", system + message(MESSAGE_TOKENS), 1)
    engine.flush_cache()
    cold, cold_reply = await ask(engine, "second turn, cold", second, 8)
    print(f"\nThe second turn starts {cold / warm:.1f} times sooner than cold.")
    print(f"Its reply is {'the same' if warm_reply == cold_reply else 'DIFFERENT'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hybrid model's hub id or folder")
    parser.add_argument("--layers", type=int, default=24, help="of the made-up checkpoint")
    parser.add_argument("--tokens", type=int, default=2000, help="of the first turn's prompt")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            make_up_checkpoint(Path(folder), args.layers)
        with Engine(args.model or folder, device="cpu", backend="cpu") as engine:
            asyncio.run(converse(engine, args.tokens))


if __name__ == "__main__":
    main()
