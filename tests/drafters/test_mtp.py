"""A checkpoint's own head: when it is on, and beside the engine's other features."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers.modeling_layers import MtpModel

from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.core import startup
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.drafters import coarse_head, select
from tests.drafters.checks import (
    DEPTH,
    GREEDY,
    PROMPTS,
    assert_drafts_match,
    assert_same_answers,
    draft_always,
    record_drafts,
)
from tests.drafters.gguf_files import with_gguf_head
from tests.drafters.mtp import add_weights, draft_logits, qwen_weights
from tests.models.checks import load, refusal, start
from tests.models.gguf_files import convert
from tests.models.image_models import prompt_with, save_family
from tests.models.pictures import noise
from tests.tiny import sharpen


@pytest.fixture
def drafted(saved):
    return saved("qwen3.5-mtp")


def test_it_is_on_unless_it_is_turned_off(drafted, tiny_llama):
    with start(drafted.folder / "model") as engine:
        assert engine.drafter == "the model's MTP head"
    with start(drafted.folder / "model", speculative="none") as engine:
        assert engine.drafter is None
    assert "has no MTP head" in refusal(tiny_llama, speculative="mtp")


def test_a_broken_head_stops_only_a_start_that_asks_for_it(drafted, tmp_path):
    folder = shutil.copytree(drafted.folder / "model", tmp_path / "model")
    add_weights(folder, {"mtp.norm.weight": torch.zeros(3)})
    with start(folder) as engine:
        assert engine.drafter is None
        assert "head is off: mtp.norm.weight has the shape [3]" in engine.warnings[0]
    assert "mtp.norm.weight has the shape [3]" in refusal(folder, speculative="mtp")


def test_a_head_that_does_not_fit_is_left_off(drafted, monkeypatch):
    folder = drafted.folder / "model"
    with monkeypatch.context() as patch:
        patch.setattr(select, "free_memory", lambda backend: 1000)
        with start(folder) as engine:
            assert engine.drafter is None
            assert "too little memory" in engine.warnings[0]

    def cut_by_a_drafter(options, model, drafter):
        layout, limits = size_caches(options, model, drafter)
        return layout, replace(limits, max_model_len=100) if drafter else limits

    size_caches = startup.size_caches
    monkeypatch.setattr(startup, "size_caches", cut_by_a_drafter)
    with start(folder, kv_cache_tokens=None, max_model_len=200, state_cache_gib=0.001) as engine:
        assert (engine.drafter, engine.limits.max_model_len) == (None, 200)
        assert "would shorten the context" in engine.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-mtp", "qwen3.5-moe-mtp"])
def test_transformers_reads_the_same_head_from_the_folder(saved, name):
    model = type(saved(name).model).from_pretrained(saved(name).folder / "model")
    with torch.no_grad():
        theirs = draft_logits(model, MtpModel.from_pretrained(model), PROMPTS[0], 1)
        assert torch.allclose(theirs, saved(name).oracle(PROMPTS[0], 1), atol=1e-3)


def test_the_extra_block_of_a_gguf_file(drafted, tmp_path):
    file = with_gguf_head(convert(drafted.model), drafted.folder / "model")
    assert_drafts_match(drafted.start(model=file.write(tmp_path / "m.gguf")), drafted.oracle)


@pytest.mark.slow
def test_a_gguf_head_in_a_file_of_its_own(drafted, tmp_path):
    body = convert(drafted.model)
    head = with_gguf_head(body, drafted.folder / "model")
    head = head.changed(tensors={name: ... for name in body.tensors if name.startswith("blk.")})
    paths = body.write(tmp_path / "m.gguf"), head.write(tmp_path / "mtp-m.gguf")
    assert_drafts_match(drafted.start(model=paths[0], draft_model=str(paths[1])), drafted.oracle)
    assert "must be one too" in refusal(drafted.folder / "model", draft_model=str(paths[1]))


def test_drafts_stay_on_a_device_that_works_ahead(drafted, monkeypatch):
    """Each step downloads once, however deep it drafts."""
    monkeypatch.setattr(ReferenceBackend, "overlaps", True)
    model, downloads = load(drafted.folder / "model"), []
    download = model.backend.download
    model.backend.download = lambda tensors: downloads.append(1) or download(tensors)
    engine = draft_always(Engine(model, kv_cache_tokens=1024, num_speculative_tokens=DEPTH))
    downloads.clear()
    assert_drafts_match(engine, drafted.oracle, PROMPTS[:1])
    assert len(downloads) == engine.stats().steps


def test_a_head_in_four_bits_drafts_nearly_as_well(drafted, monkeypatch):
    weight = torch.randn(40, 64) * torch.logspace(-3, 1, 40)[:, None]
    error = (coarse_head.in_four_bits(weight).dequantize() - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) / 14.9).all()

    monkeypatch.setattr(coarse_head, "_SMALLEST", 0)
    with drafted.start(dtype="bfloat16") as engine:
        head, hidden = engine.core.runner._drafter, torch.randn(5, 64)
        exact = engine.core.runner.model.logits(hidden)
        assert 0.02 < (head.logits(hidden) - exact).std() / exact.std() < 0.15
    assert_same_answers(drafted, dtype="bfloat16")


@pytest.mark.slow
async def test_drafts_after_a_hit_on_the_disk(drafted, tmp_path):
    from tests.tiers.support import ask
    from tests.tiers.test_models import start_eager

    runs = []
    for cached in (0, 32):
        with draft_always(start_eager(drafted.folder / "model", kv_cache_dir=tmp_path)) as engine:
            runs.append(record_drafts(engine))
            assert (
                await ask(engine, PROMPTS[2][:33], params=GREEDY)
            ).prompt.cached_tokens == cached
    assert runs[0] == runs[1] != []


@pytest.mark.slow
def test_the_same_answer_about_an_image(tmp_path):
    text = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    text["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    head = MtpModel(save_family(tmp_path, "qwen3_5", text).model, 1)
    sharpen(head.layers)
    add_weights(tmp_path, qwen_weights(head))
    params, answers = replace(GREEDY, logit_bias={9: 12}), []
    for speculative in ("none", "mtp"):
        with start(tmp_path, speculative=speculative) as engine:
            if engine.drafter:
                draft_always(engine)
            prompt = prompt_with(engine, "What is @ showing?", [noise(0)])
            answers.append([engine.generate([prompt], params)[0].outputs for _ in range(2)])
    assert answers[0] == answers[1]
    assert engine.stats().accepted_tokens > 0
