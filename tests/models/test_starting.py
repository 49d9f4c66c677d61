"""A start fails early and says why, and the options that choose a model's files are obeyed."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants

from headrace.engine.checkpoints.overrides import settle_config
from headrace.engine.models import loader
from headrace.engine.params import SamplingParams
from tests.drafters.checks import draft_always
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    edit_config,
    load,
    logprobs_of,
    random_ids,
    refusal,
    save_model,
    start,
)
from tests.models.mock_hub import COMMIT, FORBIDDEN, TAGGED
from tests.tiny import VOCAB, save_llama, save_tokenizer

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"model_type": "novel"}, {}, "does not know it"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, {}, "needs remote code"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, {}, "encoder-decoder"),
        ({"rope_parameters": {"rope_type": "spiral"}}, {}, "'spiral' is not supported"),
        ({"vocab_size": 300}, {}, "config.json implies [300, 64]"),
        ({}, {"max_model_len": 2049}, "past the model's context of 2048"),
        ({}, {"loop_kv": "shared"}, "for looped models"),
        ({}, {"block_size": 7}, "block_size must be a multiple"),
        ({}, {"draft_model": "owner/typo"}, "owner/typo is neither"),
        ({}, {"tokenizer": "owner/typo"}, "owner/typo is neither"),
        ({}, {"override_generation_config": {"top_p": 2}}, "top_p"),
    ],
)
def test_a_model_that_we_refuse_is_not_downloaded(hub, folder, changes, options, cause):
    edit_config(folder, **changes)
    assert cause in refusal("owner/model", **options)
    assert "model.safetensors" not in hub.downloaded


def test_a_model_that_cannot_fit_is_not_downloaded(hub, folder, monkeypatch):
    needed = 4 * save_llama(folder).num_parameters()
    monkeypatch.setattr(loader, "available_memory", lambda: needed - 1)
    assert "not enough memory" in refusal("owner/model")
    assert "model.safetensors" not in hub.downloaded
    monkeypatch.setattr(loader, "available_memory", lambda: needed)
    load("owner/model")
    assert "model.safetensors" in hub.downloaded


def test_a_model_without_a_tokenizer_is_not_downloaded_unless_given_one(hub, folder, tiny_llama):
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer.json" in refusal("owner/model")
    assert "model.safetensors" not in hub.downloaded
    start("owner/model", tokenizer=tiny_llama).close()


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_for_a_header(hub, status):
    hub.busy = status
    load("owner/model")
    assert hub.refused == 2  # the listing, and the header


def test_a_403_gives_the_hubs_own_reason(hub):
    assert refusal("owner/forbidden") == f"the hub answered 403 for owner/forbidden: {FORBIDDEN}"


def test_what_a_killed_download_left_is_removed_by_the_next(hub):
    weights = load("owner/model").info.folder / "model.safetensors"
    blob = weights.parents[2] / "blobs" / weights.readlink().name
    left = blob.rename(f"{blob}.0123abcd.incomplete")
    another = blob.with_name("another.0123abcd.incomplete")  # which may be in progress
    another.touch()
    load("owner/model")
    assert (left.exists(), another.exists()) == (False, True)


def test_a_revision_is_kept_in_the_download_dir_and_found_there_offline(hub, tmp_path, monkeypatch):
    hub.tagged = tmp_path / "tagged"
    save_llama(hub.tagged, max_position_embeddings=512)
    kept = {"download_dir": tmp_path / "kept"}
    assert "no branch, tag or commit named v9" in refusal("owner/model", revision="v9", **kept)
    assert load("owner/model", **kept).info.folder.name == COMMIT
    for offline, revision in ((False, "v1"), (True, "v1"), (True, TAGGED)):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        info = load("owner/model", revision=revision, **kept).info
        assert (info.context_length, info.folder.parents[2]) == (512, tmp_path / "kept")
    assert not list(tmp_path.glob("cache/models--*"))


def test_another_repositorys_tokenizer_comes_without_its_weights(hub, tiny_llama, tmp_path):
    hub.tagged = tmp_path / "tagged"
    save_tokenizer(hub.tagged, "the tagged template")
    with start(tiny_llama, tokenizer="owner/model", tokenizer_revision="v1") as engine:
        assert engine.tokenizer.pretrained.chat_template == "the tagged template"
    assert "model.safetensors" not in hub.asked


@pytest.mark.parametrize("how", ["edited", "edited in the older spelling", "overridden"])
def test_qwens_yarn_edit_gives_the_long_context(tmp_path, how):
    plain = {"rope_type": "default", "rope_theta": 1e6}
    save_model(tmp_path, "qwen2", max_position_embeddings=32768, rope_parameters=plain)
    stretched = plain | YARN | {"rope_type": "yarn"}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, rope_parameters=stretched, max_position_embeddings=131072, dtype=torch.float32
    )
    options = {"hf_overrides": {"rope_scaling": YARN}} if how == "overridden" else {}
    if how != "overridden":
        older = {"rope_parameters": ..., "rope_theta": 1e6} if "older" in how else {}
        edit_config(tmp_path, rope_scaling=YARN, **older)
    assert "context of 131072" in refusal(tmp_path, max_model_len=131073, **options)
    with start(tmp_path, max_model_len=131072, kv_cache_tokens=131072, **options) as engine:
        assert engine.limits.max_model_len == 131072
        assert_agrees(engine.generate([random_ids(70)], GREEDY)[0], logprobs_of(oracle))


def test_overrides_reach_a_model_off_the_tuned_path(tmp_path):
    save_model(tmp_path, "phi")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, layer_norm_eps=0.5)
    with start(tmp_path, hf_overrides={"layer_norm_eps": 0.5}) as engine:
        assert_agrees(engine.generate([random_ids(30)], GREEDY)[0], logprobs_of(oracle))


def test_an_override_reaches_into_a_nested_configuration():
    stored = {"text_config": {"a": 1, "b": 2}, "id2label": {"0": "x"}}
    overrides = {"text_config": {"b": 3}, "id2label": {"1": "y"}}
    assert settle_config(stored, overrides) == overrides | {"text_config": {"a": 1, "b": 3}}


@pytest.mark.parametrize(("target", "draft"), [(VOCAB + 61, VOCAB), (VOCAB, VOCAB + 61)])
def test_a_draft_may_pad_its_vocabulary_differently(tmp_path, target, draft):
    larger = save_llama(tmp_path / str(VOCAB + 61), vocab_size=VOCAB + 61)
    larger.resize_token_embeddings(VOCAB)
    larger.save_pretrained(tmp_path / str(VOCAB))
    save_tokenizer(tmp_path / str(VOCAB))
    prompt = [*random_ids(20), target - 1]
    params = SamplingParams(
        temperature=0, max_tokens=40, ignore_eos=True, logit_bias={target - 1: 1}
    )
    with start(tmp_path / str(target)) as engine:
        (expected,) = engine.generate([prompt], params)
    drafting = {"draft_model": str(tmp_path / str(draft))}
    with start(tmp_path / str(target), **drafting) as engine:
        draft_always(engine)
        (result,) = engine.generate([prompt], params)
        assert engine.stats().accepted_tokens > 0
    assert result.outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_draft_with_other_tokens_is_refused(folder, tiny_llama):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace("<|im_start|>", "<|begin|>"), "utf-8")
    assert "same vocabulary" in refusal(tiny_llama, draft_model=str(folder))


def test_where_sampling_defaults_come_from(folder, tmp_path):
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 9}')
    other = shutil.copytree(folder, tmp_path / "other")
    text = json.dumps({"top_p": 0.5, "do_sample": True})
    (other / "generation_config.json").write_text(text, "utf-8-sig")
    for source, expected in (
        ("auto", {"temperature": 0.5}),
        ("vllm", {}),
        (str(other), {"top_p": 0.5}),
    ):
        options = {"generation_config": source, "override_generation_config": {"top_k": 1}}
        with start(folder, **options) as engine:
            assert engine.info.sampling_defaults == expected | {"top_k": 1}
            sampled, greedy = (
                engine.generate("a", params)[0].outputs[0].token_ids
                for params in (SamplingParams(max_tokens=8, ignore_eos=True), GREEDY)
            )
            assert sampled == greedy


def test_max_new_tokens_caps_every_reply(tiny_llama):
    with start(tiny_llama, override_generation_config={"max_new_tokens": 5}) as engine:
        for asked, got in ((None, 5), (9, 5), (3, 3)):
            (result,) = engine.generate("a", SamplingParams(max_tokens=asked, ignore_eos=True))
            assert len(result.outputs[0].token_ids) == got


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"generation_config": "nowhere"}, "a folder with a generation_config.json"),
        ({"override_generation_config": {"num_beams": 2}}, "not num_beams"),
        ({"override_generation_config": {"temperature": "hot"}}, "cannot be 'hot'"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "must be above 0"),
        ({"hf_overrides": "{}"}, "hf_overrides must be a dict"),
    ],
)
def test_a_wrong_override(tiny_llama, options, cause):
    assert cause in refusal(tiny_llama, **options)
