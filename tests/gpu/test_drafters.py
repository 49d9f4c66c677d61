"""Every drafter on this backend, on so few tokens that the interpreter can run it."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.cuda.graphs import GraphedStack
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from tests.drafters.cases import DRAFTERS, QUICK
from tests.drafters.checks import GREEDY, PROMPTS, draft_always, record_drafts
from tests.gpu.support import tuned

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LIMITS = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 16}


@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_are_the_oracles_and_stay_on_the_device(tmp_path, name, monkeypatch):
    drafted = DRAFTERS[name](tmp_path)
    backend = tuned(torch.float32, enforce_eager=name not in QUICK, **LIMITS)
    model = load_model(EngineOptions(model=str(tmp_path / "model")), backend)
    options = LIMITS | drafted.options | {"kv_cache_tokens": 64, "num_speculative_tokens": 2}
    with draft_always(Engine(model, **options)) as engine:
        seen, download, downloads = record_drafts(engine), backend.download, []
        backend.download = lambda tensors: downloads.append(1) or download(tensors)
        call = GraphedStack.__call__

        def replay(stack, residual, batch):
            assert batch.bucket in stack._replays
            return call(stack, residual, batch)

        monkeypatch.setattr(GraphedStack, "__call__", replay)
        engine.generate(PROMPTS[1:2], replace(GREEDY, max_tokens=7))
        has_table = model.plan.mapped_count > 0  # whose rows the host reads, for the drafts too
        assert len(downloads) == (1 + has_table) * engine.stats().steps
    assert any(each.accepted for each in seen)
    for known, drafts, _ in seen:
        assert drafts == drafted.oracle(known, len(drafts)).argmax(-1).tolist()
