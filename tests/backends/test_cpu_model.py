"""A real model on each instruction set, against transformers in float32."""

from pydoc_data.topics import topics

import pytest
import torch

from headrace.engine.frontend.engine import Engine
from headrace.engine.params import SamplingParams
from tests.backends.cpu_cases import every_isa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [every_isa, pytest.mark.slow]


@pytest.fixture(scope="module")
def prose():
    """600 token ids, and the logprob of each but the first."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(topics["execmodel"])[:600])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids[None]).logits
    return ids.tolist(), logits[0, :-1].log_softmax(dim=1).gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize(("quantization", "mean", "worst"), [(None, 0.04, 0.3), ("int8", 0.15, 2)])
def test_prompt_logprobs_are_close(isa, quantization, mean, worst, prose, monkeypatch):
    monkeypatch.setenv("HEADRACE_CPU_ISA", isa)
    ids, expected = prose
    with Engine(MODEL, backend="cpu", quantization=quantization) as engine:
        assert engine.backend.instruction_set == isa
        [result] = engine.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = (torch.tensor([e.logprob for e in result.prompt.logprobs[1:]]) - expected).abs()
    print(f"{isa} {quantization}: mean {errors.mean():.4f}, worst {errors.max():.4f}")
    assert errors.mean() < mean
    assert errors.max() < worst
