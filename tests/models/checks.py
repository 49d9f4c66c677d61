"""Holds an engine to an oracle that sees each sequence alone, whole and without a cache."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers

from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.errors import StartupError
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.tiny import SIZES, VOCAB, save_tokenizer, sharpen

BACKENDS = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = 1e-3
CHUNK = 23
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}  # they take any size
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 11, "num_hidden_layers": 3}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def save_model(
    folder, model_type, auto=transformers.AutoModelForCausalLM, touch_up=None, **settings
):
    """Returns transformers' own float32 model."""
    sizes = {key: value for key, value in (SIZES | settings).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = sharpen(auto.from_config(config, **EAGER))
    if touch_up:
        touch_up(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def edit_config(folder, **changes):
    """`...` removes a key."""
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def load(folder, **options):
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    return load_model(EngineOptions(model=str(folder), **options), backend)


def block_named(model, name, kind=object):
    return next(b for at, b in model.plan.named_blocks() if at == name and isinstance(b, kind))


def start(folder, backend="cpu", **options):
    device = "cuda" if backend == "cuda" else "cpu"
    usual = {"dtype": "float32", "kv_cache_tokens": 1024, "max_num_batched_tokens": CHUNK}
    options = usual | options
    if backend == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        from tests.gpu.support import tuned  # imports Triton

        model = load_model(EngineOptions(model=str(folder), **options), tuned(torch.float32))
        return Engine(model, **options)
    return Engine(str(folder), device=device, backend=backend, **options)


def refusal(model, **options):
    with pytest.raises(StartupError) as caught:
        start(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=count)


def prompts():
    """Of several chunks, of less than one, of one token, and one that shares two blocks."""
    long = random_ids(70)
    return [long, random_ids(9, seed=1), [7], long[:37] + random_ids(6, seed=2)]


def logprobs_of(model):
    """An oracle: from token ids and the prompt's length to logprobs [T, V]."""
    return lambda ids, _: model(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def errors(result, oracle):
    """How far each token's logprob is from the oracle's, and the oracle's own greedy tokens."""
    prompt, (output,) = result.prompt.token_ids, result.outputs
    ids = prompt + output.token_ids
    with torch.no_grad():
        table = oracle(ids[:-1], len(prompt))
    ours = torch.tensor([s.logprob for s in result.prompt.logprobs[1:] + output.logprobs])
    theirs = table[range(len(table)), ids[1:]]
    return (ours - theirs).abs(), table[len(prompt) - 1 :].argmax(-1).tolist()


def assert_agrees(result, oracle):
    distances, greedy = errors(result, oracle)
    assert result.outputs[0].token_ids == greedy
    assert distances.max() < TOLERANCE


def assert_matches(engine, oracle):
    """Batched and chunked, first cold and then from the prefix cache."""
    with engine:
        for warm in (False, True):
            results = engine.generate(prompts(), GREEDY)
            for result in results:
                assert_agrees(result, oracle)
            assert results[0].prompt.cached_tokens == (64 if warm else 0)
