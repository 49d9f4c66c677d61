"""Quantized checkpoints give the logprobs of their unpacked weights in transformers."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace.engine.backends.quantized import Fp8Weight
from headrace.engine.backends.reference.backend import QuantizedLinear, ReferenceBackend
from headrace.engine.errors import StartupError
from headrace.engine.models import loader
from headrace.engine.models.fallback import placeholder_weights
from headrace.engine.models.fallback.packing import PackedLinear
from tests.architectures import DELTA, save_case
from tests.engine.test_same_answer import answer
from tests.engine.test_same_answer import prompts as crowd_of
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    block_named,
    edit_config,
    load,
    logprobs_of,
    prompts,
    refusal,
    save_model,
    start,
)
from tests.models.quantization.writers import (
    WRITERS,
    block_fp8,
    edit_tensors,
    save_preset,
    save_quantized,
)
from tests.models.test_embeddings import PLAIN, assert_pools, unit_mean
from tests.models.test_own_cache import CASES as OWN_CACHE

MIXTRAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QUICK = ("awq", "gptq-act-order", "fp8-block", "ct-w8a8")


def assert_serves(folder, model, backend="cpu", **options):
    with start(folder, backend, **options) as engine:
        for result in engine.generate(prompts()[:2], GREEDY):
            assert_agrees(result, logprobs_of(model))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in WRITERS]
)
def test_a_dense_model(tmp_path, name):
    assert_serves(tmp_path, save_quantized(tmp_path, WRITERS[name]))


@pytest.mark.parametrize("backend", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_other_backends(tmp_path, backend):
    writer = WRITERS["gptq-act-order"]
    special = {"lm_head": writer, "o_proj": WRITERS["gptq"]}
    settings = QWEN | {"mlp_only_layers": [0], "vocab_size": 264}
    model = save_quantized(tmp_path, writer, "qwen3_moe", special, **settings)
    small = {"max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 8}  # few graphs
    with start(tmp_path, backend, **small) as engine:
        for result in engine.generate(prompts()[1:3], replace(GREEDY, max_tokens=3)):
            assert_agrees(result, logprobs_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM"])
def test_a_preset_as_compressed_tensors_saves_it(tmp_path, preset):
    model = save_model(tmp_path, "llama", hidden_size=128, intermediate_size=256)
    assert_serves(tmp_path, save_preset(tmp_path, model, preset))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_type"), [("fp8-block", "qwen3_5_moe_text"), ("gptq-act-order", "qwen3_next")]
)
def test_hybrid_models(tmp_path, name, model_type):
    """Their small projections stay in floats, beside packed rows of the same linear."""
    special = dict.fromkeys(["in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate"])
    settings = DELTA | QWEN | {"shared_expert_intermediate_size": 32}
    settings |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = save_quantized(tmp_path, WRITERS[name], model_type, special, **settings)
    assert_serves(tmp_path, model)


@pytest.mark.slow
def test_qwen3_5_with_nvfp4_experts_and_fp8_attention(tmp_path, backend):
    """As ModelOpt mixes them."""
    nvfp4 = WRITERS["modelopt-nvfp4"]
    special = dict.fromkeys(["in_proj_a", "in_proj_b", "shared_expert_gate"])
    special |= dict.fromkeys(["gate_proj", "up_proj", "down_proj", "lm_head"], nvfp4)
    settings = DELTA | QWEN | {"shared_expert_intermediate_size": 32}
    writer = WRITERS["modelopt-fp8"]
    model = save_quantized(tmp_path, writer, "qwen3_5_moe_text", special, **settings)
    assert_serves(tmp_path, model, backend)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq-act-order", {}),
        pytest.param("fp8-block", {}, marks=pytest.mark.slow),
        pytest.param("ct-w4a16", {"quantization": "int8"}, marks=pytest.mark.slow),
    ],
)
def test_the_same_answer_in_a_crowd(tmp_path, name, options):
    save_quantized(tmp_path, WRITERS[name])
    answers = []
    for batch, chunk in ((crowd_of(5)[-1:], 128), (crowd_of(5), 19)):
        with start(tmp_path, dtype="auto", max_num_batched_tokens=chunk, **options) as engine:
            assert engine.backend.precision == WRITERS[name].config["quant_method"]
            answers.append(answer(engine, batch))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("gptq-act-order", "mixtral", MIXTRAL),
        ("fp8-block", "qwen3_moe", QWEN),
        ("modelopt-nvfp4", "qwen3_moe", QWEN),
        ("awq", "qwen2", {"tie_word_embeddings": True}),  # with biases
        ("ct-w4a16-asymmetric", "phi3", {}),  # with fused projections
    ],
)
def test_other_families(tmp_path, name, model_type, settings):
    assert_serves(tmp_path, save_quantized(tmp_path, WRITERS[name], model_type, **settings))


def test_ignored_modules_and_quantized_tables(tmp_path):
    writer = WRITERS["ct-w4a16"]
    special = {"0.self_attn.k_proj": None, "1.mlp.up_proj": None}
    special |= {"lm_head": writer, "embed_tokens": writer}
    assert_serves(tmp_path, save_quantized(tmp_path, writer, special=special))


@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_experts_in_fp8(tmp_path, inputs_first):
    model, writer = save_model(tmp_path, "qwen3_moe", **QWEN | {"hidden_size": 96}), block_fp8()
    model.save_pretrained(tmp_path, save_original_format=False)
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name, weight in model.named_parameters():
            if weight.ndim == 3:
                view = weight.data.mT if inputs_first else weight.data
                each = [writer.write(*expert.shape, generator) for expert in view]
                view.copy_(torch.stack([unpacked for _, unpacked in each]))
                for part, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                    tensors[name + suffix] = torch.stack([stored[part] for stored, _ in each])

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=writer.config)
    assert isinstance(block_named(load(tmp_path), "layers.0.mlp").experts.down[0], QuantizedLinear)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("stacked", [False, True])
def test_gemma_4s_experts_in_fp8_stay_as_small_as_the_memory_check_counts(tmp_path, stacked):
    model, writer = save_case(tmp_path, "gemma4-experts", moe_intermediate_size=32), block_fp8()
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name, weight in model.named_parameters():
            if weight.ndim != 3:
                continue
            del tensors[name]
            at, _, kind = name.rpartition(".")
            halves = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            views = (
                weight.data if stacked else weight.data.view(5 * len(halves), -1, weight.shape[2])
            )
            each = [writer.write(*view.shape, generator) for view in views]
            views.copy_(torch.stack([unpacked for _, unpacked in each]))
            for part in each[0][0]:
                own = [stored[part] for stored, _ in each]
                names = [f"{at}.{number}.{half}.{part}" for number in range(5) for half in halves]
                whole = {name + part.removeprefix("weight"): torch.stack(own)}
                tensors |= whole if stacked else dict(zip(names, own, strict=True))

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=writer.config)
    with patch.object(ReferenceBackend, "pack_experts", autospec=True) as pack_experts:
        load(tmp_path)
    experts = pack_experts.call_args.args[1]
    assert {type(w) for e in experts for w in (e.gate, e.up, e.down)} == {Fp8Weight}
    assert_serves(tmp_path, model)


def test_the_memory_check_counts_a_widened_weight_as_floats(tmp_path, monkeypatch):
    model, writer = save_case(tmp_path, "deepseek-v3"), block_fp8()

    def quantize(tensors):
        for name in [name for name in tensors if "kv_b_proj" in name]:
            parts, _ = writer.write(*tensors.pop(name).shape, torch.Generator().manual_seed(0))
            tensors |= {name.replace("weight", part): tensor for part, tensor in parts.items()}

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=writer.config)
    monkeypatch.setattr(loader, "available_memory", lambda: 4 * model.num_parameters() - 1)
    assert "not enough memory" in refusal(tmp_path)


@pytest.mark.slow
def test_a_modules_tensors_in_different_shards_on_the_hub(hub, folder):
    model = save_quantized(folder, WRITERS["gptq"])
    tensors = load_file(folder / "model.safetensors")
    places = {
        name: f"model-{number % 3}.safetensors" for number, name in enumerate(sorted(tensors))
    }
    for file in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_serves("owner/model", model)


def test_tensors_that_do_not_fit_are_refused_before_they_are_fetched(hub, folder, tmp_path):
    save_quantized(folder, WRITERS["gptq"])
    edit_config(folder, quantization_config=WRITERS["gptq"].config | {"group_size": 16})
    assert "scales has the shape" in refusal("owner/model")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_a_weight_that_does_not_fit_the_model(tmp_path):
    save_quantized(tmp_path, WRITERS["awq"])
    edit_config(tmp_path, intermediate_size=128)
    assert "gate_proj.weight has the shape [96, 64], but config.json implies" in refusal(tmp_path)


@pytest.mark.slow
def test_a_draft_with_a_quantized_head_of_another_size(tmp_path, tiny_llama):
    writer = WRITERS["ct-w8a8"]
    save_quantized(tmp_path, writer, special={"lm_head": writer}, vocab_size=264)
    with start(tiny_llama, "reference", draft_model=str(tmp_path)) as engine:
        (drafted,) = engine.generate(prompts()[1:2], GREEDY)
    with start(tiny_llama, "reference") as engine:
        (plain,) = engine.generate(prompts()[1:2], GREEDY)
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids


def test_transformers_modules_keep_their_linears_packed(tmp_path):
    writer = WRITERS["ct-w4a16"]
    model = save_quantized(tmp_path, writer, "phi", special={"lm_head": writer})
    modules = load(tmp_path)._model.modules()
    kinds = [type(module.packed) for module in modules if isinstance(module, PackedLinear)]
    assert kinds == [QuantizedLinear] * 13
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("olmoe", QWEN | {"num_key_value_heads": 4}),
        pytest.param("gemma2", {"head_dim": 16}, marks=pytest.mark.slow),
    ],
    ids=["experts", "own cache"],
)
def test_what_transformers_modules_widen(tmp_path, monkeypatch, model_type, settings):
    model = save_quantized(tmp_path, WRITERS["awq"], model_type, **settings)
    assert "widens" in load(tmp_path).info.warnings[0]
    assert_serves(tmp_path, model)
    monkeypatch.setattr(placeholder_weights, "available_memory", lambda: 1000)
    with pytest.raises(StartupError, match="widens its quantized weights"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "fp8-block"])
def test_an_adapter_of_the_original_model(tmp_path, name):
    from tests.lora.adapters import peft_oracle, save_adapter  # importing PEFT takes seconds

    model = save_quantized(tmp_path / "quantized", WRITERS[name])
    model.save_pretrained(tmp_path / "plain")
    adapter = save_adapter(tmp_path / "plain", tmp_path / "adapter")
    with start(tmp_path / "quantized", lora_modules={"own": adapter}) as engine:
        (result,) = engine.generate(prompts()[:1], replace(GREEDY, adapter="own"))
    assert_agrees(result, peft_oracle(tmp_path / "plain", adapter))


@pytest.mark.slow
async def test_an_encoder(tmp_path):
    writer = replace(WRITERS["ct-w8a8"], skip=("embeddings",))
    model = save_quantized(tmp_path, writer, "bert", auto=transformers.AutoModel, **PLAIN)
    assert isinstance(load(tmp_path)._model.encoder.layer[0].output.dense.packed, QuantizedLinear)
    await assert_pools(start(tmp_path), model, unit_mean)


@pytest.mark.slow
def test_deepseek_v3_in_block_fp8(tmp_path):
    model = save_quantized(tmp_path, block_fp8(), "deepseek_v3", **OWN_CACHE["deepseek_v3"])
    assert_serves(tmp_path, model)


@pytest.mark.slow
def test_gpt_2s_transposed_layers_are_refused(tmp_path):
    save_model(tmp_path, "gpt2")

    def quantize(tensors):
        for name in [name for name in tensors if ".c_" in name and name.endswith("weight")]:
            parts, _ = WRITERS["gptq"].write(*tensors.pop(name).T.shape, torch.Generator())
            tensors |= {name.replace("weight", part): tensor for part, tensor in parts.items()}

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=WRITERS["gptq"].config)
    assert "has the shape [192, 64], but config.json implies [64, 192]" in refusal(tmp_path)
