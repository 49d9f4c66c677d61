"""Encoders with their pooling, and decoders by their last token."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.models.decoder import Decoder
from tests.models.checks import load, prompts, random_ids, save_model, start

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [*prompts(), random_ids(66, seed=3), random_ids(11, seed=4)]
PLAIN = {"num_key_value_heads": ..., "max_position_embeddings": 128}


def save_encoder(folder, model_type="bert", **settings):
    return save_model(folder, model_type, transformers.AutoModel, **PLAIN | settings)


def save_modules(folder, **modules):
    """sentence-transformers' files: each keyword is a module, and its value the configuration."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))


def save_prompt(folder, prompt):
    config = {"prompts": {"other": "Not this. ", "query": prompt}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))


async def embed(engine, inputs):
    results = await (await engine.submit_embedding(inputs)).results()
    return np.stack([result.prompt.embedding for result in results])


async def assert_pools(engine, model, pool):
    with torch.no_grad():
        wanted = [pool(model(torch.tensor([ids])).last_hidden_state[0]) for ids in PROMPTS]
    with engine:
        for _ in ("cold", "warm"):
            np.testing.assert_allclose(await embed(engine, PROMPTS), np.stack(wanted), atol=1e-4)


def unit_mean(hidden):
    return F.normalize(hidden.mean(0), dim=0)


def unit_last(hidden):
    return F.normalize(hidden[-1], dim=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "context"),
    [
        ("bert", {}, 128),
        ("roberta", {"pad_token_id": 1}, 126),
        ("mpnet", {"pad_token_id": 1}, 126),
        ("distilbert", {"hidden_dim": 96}, 128),
        ("modernbert", {"local_attention": 8}, 128),
    ],
)
async def test_an_encoder_matches_transformers(tmp_path, backend, model_type, settings, context):
    model = save_encoder(tmp_path, model_type, **settings)
    engine = start(tmp_path, backend, max_num_batched_tokens=512)
    assert engine.limits.max_model_len == context
    assert np.isfinite(await embed(engine, [random_ids(context)])).all()
    await assert_pools(engine, model, unit_mean)


async def test_prompts_share_a_step(tmp_path):
    save_encoder(tmp_path)
    with start(tmp_path, max_num_batched_tokens=512) as engine:
        generations = [await engine.submit_embedding([ids]) for ids in PROMPTS]
        for generation in generations:
            await generation.results()
        assert engine.stats().steps == 1


def weighted(hidden):
    return sum(row * weight for weight, row in enumerate(hidden, 1)) / sum(range(len(hidden) + 1))


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda hidden: hidden[0]),
        ({"pooling_mode": "lasttoken"}, lambda hidden: hidden[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, weighted),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            lambda hidden: torch.cat([hidden.max(0).values, hidden.mean(0) * len(hidden) ** 0.5]),
        ),
    ],
)
async def test_pooling_modes(tmp_path, config, pool):
    model = save_encoder(tmp_path)
    save_modules(tmp_path, Pooling=config)
    await assert_pools(start(tmp_path), model, pool)


async def test_a_dense_layer_after_pooling(tmp_path):
    model, dense = save_encoder(tmp_path), torch.nn.Linear(64, 24)
    tanh = {"activation_function": "torch.nn.modules.activation.Tanh"}
    save_modules(tmp_path, Pooling={"pooling_mode": "cls"}, Dense=tanh, Normalize={})
    save_file(dense.state_dict(prefix="linear."), tmp_path / "Dense/model.safetensors")
    await assert_pools(start(tmp_path), model, lambda h: F.normalize(dense(h[0]).tanh(), dim=0))


def test_an_unknown_module_is_refused(tmp_path):
    save_encoder(tmp_path)
    save_modules(tmp_path, Pooling={"pooling_mode": "mean"}, LSTM={})
    with pytest.raises(StartupError, match="module LSTM is not supported"):
        load(tmp_path)


def test_the_trained_length_is_the_context_unless_more_is_asked_for(tmp_path):
    save_encoder(tmp_path)
    save_modules(tmp_path, Pooling={"pooling_mode": "mean"})
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    contexts = [load(tmp_path, max_model_len=n).info.context_length for n in (None, 100, 128)]
    assert contexts == [32, 100, 128]


@pytest.mark.parametrize("model_type", ["llama", "phi"])  # one on each path
async def test_a_decoder_gives_its_last_token(tmp_path, backend, model_type):
    model = save_model(tmp_path, model_type)
    await assert_pools(start(tmp_path, backend), model.model, unit_last)


@pytest.mark.parametrize(
    ("tied", "mode", "pool", "tuned"),
    [
        (True, "lasttoken", unit_last, True),
        (False, "lasttoken", unit_last, False),
        (True, "mean", unit_mean, False),
    ],
)
async def test_a_decoder_published_for_embedding(tmp_path, tied, mode, pool, tuned):
    model = save_encoder(tmp_path, "qwen3", num_key_value_heads=2, tie_word_embeddings=tied)
    save_modules(tmp_path, Pooling={"pooling_mode": mode}, Normalize={})
    assert isinstance(load(tmp_path), Decoder) == tuned
    await assert_pools(start(tmp_path), model, pool)


def test_an_encoder_cannot_generate(tmp_path):
    save_model(tmp_path, "bert", transformers.AutoModelForMaskedLM, **PLAIN)
    with start(tmp_path) as engine, pytest.raises(InvalidRequestError, match="is an encoder"):
        engine.generate("text")
