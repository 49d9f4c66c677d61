"""Tensor parallelism on this backend. In the interpreter the ranks are threads, on gloo."""

import threading

import pytest
import torch

from headrace.engine.backends.cuda import capture, graphs
from headrace.engine.core import startup
from headrace.engine.frontend.engine import Engine
from headrace.engine.params import SamplingParams
from tests.gpu.support import INTERPRETED, tuned
from tests.parallel.threads import join_ranks, use_threads
from tests.tiny import save_llama

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SMALL = {"max_model_len": 16, "max_num_batched_tokens": 8, "max_num_seqs": 2}
SMALL |= {"kv_cache_tokens": 256, "dtype": "float32"}
PROMPTS = [[5, 80, 33, 9, 150, 61, 7, 200, 41], [90]]
DRAWN = SamplingParams(max_tokens=3, ignore_eos=True, seed=1, repetition_penalty=1.5, logprobs=0)


@pytest.fixture
def device(monkeypatch, request):
    if not INTERPRETED:
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        return "cuda"
    from triton.runtime.interpreter import GridExecutor

    launch, alone = GridExecutor.__call__, threading.Lock()

    def one_at_a_time(*arguments, **named):
        with alone:
            return launch(*arguments, **named)

    def select(options):
        if options.backend == "reference":
            return usual(options)
        return tuned(torch.float32, max_num_seqs=2, max_num_batched_tokens=8)

    usual = startup.select_backend
    monkeypatch.setattr(GridExecutor, "__call__", one_at_a_time)
    monkeypatch.setattr(startup, "select_backend", select)
    monkeypatch.delitem(capture.RECORDERS, "cpu")  # gloo's collectives cannot be captured
    use_threads(monkeypatch)
    request.addfinalizer(join_ranks)  # a late launch would unpatch Triton under the next test
    return "cpu"


def draws(engine):
    outputs = [result.outputs[0] for result in engine.generate(PROMPTS, DRAWN)]
    return [o.token_ids for o in outputs], [entry.logprob for entry in outputs[-1].logprobs]


def test_two_ranks_match_the_reference_though_one_cannot_record_prompts(
    tmp_path, device, monkeypatch
):
    def recorder(device):
        def record(step):
            replay = usual(device)(step)
            is_first = threading.current_thread().name.startswith("headrace-worker")
            if is_first and step.args[0].bucket.chunks:
                raise capture.CaptureError("capture failed")
            return replay

        return record

    usual = graphs.recorder
    monkeypatch.setattr(graphs, "recorder", recorder)
    save_llama(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    with Engine(str(tmp_path), device="cpu", backend="reference", **SMALL) as engine:
        tokens, logprobs = draws(engine)
    with Engine(str(tmp_path), device=device, tensor_parallel_size=2, **SMALL) as engine:
        assert engine.backend.name == "cuda"
        assert "steps with a prompt run without graphs" in engine.warnings[0]
        assert draws(engine) == (tokens, pytest.approx(logprobs, abs=1e-3))
