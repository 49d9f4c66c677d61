"""Each format's tensors become our layouts, and no value changes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from headrace.engine.backends.quantized import QuantizedWeight
from headrace.engine.checkpoints import open_files
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.models import loader
from headrace.engine.options import EngineOptions
from tests.models.checks import edit_config, load
from tests.models.quantization import writers
from tests.models.quantization.writers import WRITERS, edit_tensors, save_tensors

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def save(folder, writer, **special):
    """Two modules and no more of a model. Returns their weights by name."""
    generator, stored, weights = torch.Generator().manual_seed(0), {}, {}
    for at, shape in ((UP, (96, 64)), (DOWN, (32, 160))):
        own = special.get(at.rpartition(".")[2], writer)
        tensors, weights[f"{at}.weight"] = own.write(*shape, generator)
        stored |= {f"{at}.{part}": tensor for part, tensor in tensors.items()}
    save_tensors(folder, stored)
    config = {"model_type": "llama", "quantization_config": writer.config}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def read(folder):
    checkpoint = Checkpoint(EngineOptions(model=str(folder)))
    stored = checkpoint.tensors
    return {name: checkpoint.matrix(name, *stored[name].shape) for name in checkpoint.quantized}


def assert_reads(folder, expected):
    weights = read(folder)
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert isinstance(weight, QuantizedWeight)
        assert torch.equal(weight.dequantize(), expected[name])


def with_weights(name, **changes):
    config = json.loads(json.dumps(WRITERS[name].config))
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize("name", WRITERS)
def test_no_value_changes(tmp_path, name):
    assert_reads(tmp_path, save(tmp_path, WRITERS[name]))


def test_the_writers_pack_as_the_makers_do():
    """The first words that autoawq 0.2.7, auto-gptq 0.7.1 and GPTQModel 7.3 made of 0, 5, 10..."""

    def first(words):
        return [word & 0xFFFFFFFF for word in words[0, :2].tolist()]

    codes = 5 * torch.arange(32)[None]
    assert first(writers.pack_awq(codes % 16)) == [0x39F5E4A0, 0xB17D6C28]
    for bits, weights, zeros in [
        (2, [0xE4E4E4E4, 0xE4E4E4E4], [0x8F8F8F8F, 0x8F8F8F8F]),
        (3, [0xA878CEA8, 0xCEA878CE], [0x67543C67, 0x3C67543C]),
        (4, [0x3E94FA50, 0xB61C72D8], [0x2D83E93F, 0xA50B61C7]),
        (8, [0x0F0A0500, 0x231E1914], [0x0E0903FF, 0x221D1813]),
    ]:
        assert first(writers.pack_words(codes % 2**bits, bits)) == weights
        assert first(writers.pack_gptq_zeros(codes % 2**bits, bits, "gptq")) == zeros


CT = WRITERS["ct-w4a16"].config
FOLDED = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("awq", {"quant_method": "AWQ", "version": "GEMM", "w_bit": 4, "q_group_size": 32}),
        ("awq", WRITERS["awq"].config | {"format": "gemm", "backend": "autoawq"}),
        ("gptq", {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": None}),
        ("gptq-v2", {"quant_method": "gptq", "bits": 4, "group_size": 32, "format": "gptq_v2"}),
        ("gptq-act-order", WRITERS["gptq-act-order"].config | {"desc_act": False}),
        ("fp8-tensor", WRITERS["fp8-tensor"].config | {"weight_block_size": None}),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_NVFP4", "producer": {"name": "modelopt"}}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4"}),
        ("ct-w4a16", CT | {"quantization_status": "frozen", "sparsity_config": {}}),
        ("ct-w4a16", CT | {"sparsity_config": {"format": "dense"}, "transform_config": FOLDED}),
        ("ct-w4a16", CT | {"kv_cache_scheme": {"type": "float"}, "ignore": ["re:.*"]}),
        ("ct-w4a16", {"quant_method": "compressed_tensors", "quantization_config": CT}),
        ("ct-w4a16", with_weights("ct-w4a16", strategy=None, actorder="weight")),
        ("ct-w8a16", with_weights("ct-w8a16", strategy=None, group_size=-1)),
        ("ct-fp8-block", with_weights("ct-fp8-block", block_structure="16x32")),
    ],
)
def test_other_spellings_of_a_configuration(tmp_path, name, config):
    expected = save(tmp_path, WRITERS[name])
    edit_config(tmp_path, quantization_config=config)
    assert_reads(tmp_path, expected)


@pytest.mark.parametrize("key", ["compression_config", "text_config"])
def test_other_places_in_config_json(tmp_path, key):
    expected = save(tmp_path, WRITERS["ct-w4a16"])
    value = {"quantization_config": CT} if key == "text_config" else CT
    edit_config(tmp_path, quantization_config=..., **{key: value})
    assert_reads(tmp_path, expected)


@pytest.mark.parametrize(
    ("name", "file", "stated"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_file_of_the_quantizers_own(tmp_path, name, file, stated):
    expected = save(tmp_path, WRITERS[name])
    edit_config(tmp_path, quantization_config=...)
    with pytest.raises(StartupError, match=r"weight\w* is quantized \(\w+\), but config.json"):
        read(tmp_path)
    (tmp_path / file).write_text(json.dumps(stated))
    assert_reads(tmp_path, expected)


def test_gptq_with_rules_for_some_modules(tmp_path):
    expected = save(tmp_path, WRITERS["gptq"], down_proj=writers.gptq(8, 16))
    rules = {"-:.*gate$": {}, r"+:.*\.down_": {"bits": 8, "group_size": 16}, ".*down": {"bits": 2}}
    edit_config(tmp_path, quantization_config=WRITERS["gptq"].config | {"dynamic": rules})
    assert_reads(tmp_path, expected)


def test_gptq_from_before_act_order(tmp_path):
    expected = save(tmp_path, WRITERS["gptq"])
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{UP}.g_idx"))
    assert_reads(tmp_path, expected)


@pytest.mark.parametrize("target", [DOWN, "re:.*down_proj$"])
def test_compressed_tensors_in_mixed_precision(tmp_path, target):
    fp8 = WRITERS["ct-fp8-channel"]
    expected = save(tmp_path, WRITERS["ct-w4a16"], down_proj=fp8)
    groups = {
        "a": CT["config_groups"]["group_0"] | {"format": "pack-quantized"},
        "b": fp8.config["config_groups"]["group_0"] | {"format": "float-quantized"},
    }
    groups["b"]["targets"] = [target]
    config = CT | {"format": "mixed-precision", "config_groups": groups}
    edit_config(tmp_path, quantization_config=config)
    assert_reads(tmp_path, expected)


@pytest.mark.parametrize("modelopt", [False, True])
def test_nvfp4_with_any_scale_for_its_tensor_is_right_to_float32s_precision(tmp_path, modelopt):
    expected = save(tmp_path, writers.nvfp4(modelopt=modelopt, exact=False))
    actual = {name: weight.dequantize() for name, weight in read(tmp_path).items()}
    torch.testing.assert_close(actual, expected, rtol=4 * 2**-23, atol=0)


@pytest.mark.parametrize("method", ["ct", "modelopt"])
def test_nvfp4_mixed_with_fp8(tmp_path, method):
    nvfp4, fp8 = WRITERS[f"{method}-nvfp4"], WRITERS["ct-fp8-channel"]
    expected = save(tmp_path, nvfp4, down_proj=fp8)
    if method == "ct":
        narrow, wide = (own.config["config_groups"]["group_0"] for own in (nvfp4, fp8))
        groups = {
            "a": narrow | {"format": "nvfp4-pack-quantized"},
            "b": wide | {"format": "float-quantized", "targets": [DOWN]},
        }
        mixed = {"format": "mixed-precision", "config_groups": groups}
    else:
        layers = {UP: {"quant_algo": "W4A16_NVFP4", "group_size": 16}, DOWN: {"quant_algo": "FP8"}}
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_config(tmp_path, quantization_config=nvfp4.config | mixed)
    assert_reads(tmp_path, expected)


def test_compressed_tensors_in_act_order(tmp_path):
    """Releases that wrote `weight_g_idx` looked up each column's scale by it."""
    expected, order = save(tmp_path, WRITERS["ct-w4a16"]), torch.arange(64) * 27 % 64

    def shuffle(tensors):
        scales = tensors[f"{UP}.weight_scale"].float()
        codes = (expected[f"{UP}.weight"] / scales.repeat_interleave(32, 1)).round()
        expected[f"{UP}.weight"] = codes * scales[:, order // 32]
        tensors[f"{UP}.weight_g_idx"] = (order // 32).int()
        tensors[f"{DOWN}.weight_g_idx"] = torch.full((160,), -1, dtype=torch.int32)

    edit_tensors(tmp_path, shuffle)
    edit_config(tmp_path, quantization_config=with_weights("ct-w4a16", actorder="group"))
    assert_reads(tmp_path, expected)


def test_a_file_is_not_opened_anew_for_each_tensor(tmp_path, monkeypatch):
    opened, safe_open = [], open_files.safe_open
    monkeypatch.setattr(
        open_files, "safe_open", lambda *args: opened.append(args) or safe_open(*args)
    )
    expected = save(tmp_path, WRITERS["gptq"])
    assert_reads(tmp_path, expected)
    assert len(opened) == 1
    monkeypatch.setattr(open_files, "_MAPPED_BYTES", 1000)
    assert_reads(tmp_path, expected)
    assert len(opened) > 2


def test_memory_is_checked_against_the_packed_size(tmp_path, monkeypatch):
    writers.save_quantized(tmp_path, WRITERS["awq"], tie_word_embeddings=True)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(loader, "available_memory", lambda: size * 5 // 4)
    load(tmp_path)
    monkeypatch.setattr(loader, "available_memory", lambda: size * 3 // 4)
    with pytest.raises(StartupError, match="not enough memory"):
        load(tmp_path)


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        read(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes: use one in awq"),
        ("awq", {"quant_method": None}, "quantized with an unnamed method"),
        ("awq", {"version": "GEMV"}, 'awq checkpoints with version "gemv" are not supported'),
        ("awq", {"backend": "llm-awq"}, "llm-awq's packing"),
        ("awq", {"bits": 3}, "with bits 3 are not supported (only 4)"),
        ("awq", {"group_size": 0}, "group_size in quantization_config must be above 0 or -1"),
        ("awq", {"group_size": 16}, "scales has the shape [5, 32], but quantization_config and"),
        ("awq", {"quant_method": "gptq", "version": None}, "scales has the shape"),
        ("gptq", {"bits": None}, "quantization_config has no bits, which gptq needs"),
        ("gptq", {"bits": "4"}, 'with bits "4" are not supported'),
        ("gptq", {"bits": 8}, "has the shape"),
        ("gptq", {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"rotation": "hadamard"}, "with rotation are not supported"),
        ("gptq", {"pack_dtype": "int16"}, 'pack_dtype "int16"'),
        ("gptq", {"dynamic": {"(": {}}}, "is not a regular expression"),
        ("gptq", {"dynamic": ["a"]}, 'dynamic must be an object, not ["a"]'),
        ("fp8-block", {"weight_block_size": [128, 128]}, "imply [1, 2]"),
        ("fp8-block", {"weight_block_size": None}, "weight_scale_inv has the shape"),
        ("fp8-block", {"weight_block_size": [128]}, "must be two sizes, not [128]"),
        ("fp8-block", {"fmt": "e5m2"}, 'fmt "e5m2"'),
        ("fp8-block", {"expert_dtype": "fp4"}, 'expert_dtype "fp4"'),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("ct-w4a16", {"format": "mxfp4-pack-quantized"}, 'format "mxfp4-pack-quantized"'),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, 'with quant_algo "nvfp4_awq" are not'),
        ("modelopt-fp8", {"quantized_layers": {UP: {"quant_algo": "MXFP8"}}}, '"mxfp8"'),
        ("ct-w4a16", {"format": "dense"}, 'format "dense"'),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4a16", {"transform_config": ONLINE}, "transforms of activations"),
        ("ct-w4a16", {"config_groups": {}}, "no target in quantization_config names it"),
        ("ct-w4a16", with_weights("ct-w4a16", type="float"), "group_size 32 are not supported"),
        ("ct-w4a16", with_weights("ct-w4a16", strategy="tensor_group"), '"tensor_group"'),
        ("ct-w4a16", with_weights("ct-w4a16", symmetric=False), "no tensor named"),
        ("ct-w4a16", with_weights("ct-w4a16", actorder="group"), "weight_g_idx"),
        ("ct-w4a16-asymmetric", with_weights("ct-w4a16"), "weight_zero_point is I32"),
        ("ct-w8a8-asymmetric", with_weights("ct-w8a8"), "is symmetric"),
        ("ct-w8a16", with_weights("ct-w8a16", num_bits=4), "weight_shape says [32, 160], but"),
        ("ct-w8a8", with_weights("ct-w8a8", type="float"), "is I8, but quantization_config"),
    ],
)
def test_a_configuration_that_is_lacking_or_wrong(tmp_path, name, changes, cause):
    save(tmp_path, WRITERS[name])
    edit_config(tmp_path, quantization_config=WRITERS[name].config | changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["awq", "gptq-act-order", "fp8-block", "ct-w8a8-asymmetric", "ct-w4a16-asymmetric", "ct-nvfp4"],
)
def test_every_tensor_that_is_missing_short_or_of_another_type(tmp_path, name):
    save(tmp_path, WRITERS[name])
    whole = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in whole if key.startswith(UP)]:
        rest = {other: tensor for other, tensor in whole.items() if other != key}
        for damaged in ({}, {key: whole[key][1:]}, {key: whole[key].to(torch.int16)}):
            save_tensors(tmp_path, rest | damaged)
            with pytest.raises(StartupError, match=UP):
                Checkpoint(EngineOptions(model=str(tmp_path))).matrix(f"{UP}.weight", 96, 64)


@pytest.mark.parametrize(
    ("name", "part", "value", "cause"),
    [
        ("gptq", "g_idx", 2, "g_idx names a group outside the 2 that have scales"),
        ("gptq", "g_idx", -1, "g_idx names a group outside"),
        ("awq", "scales", torch.nan, "scales holds a scale that is not a finite number"),
        ("modelopt-nvfp4", "weight_scale", torch.nan, "is not a finite number"),
        ("ct-nvfp4", "weight_global_scale", 0, "is not a finite number"),
        ("fp8-block", "weight_scale_inv", torch.inf, "is not a finite number"),
    ],
)
def test_a_value_that_cannot_be(tmp_path, name, part, value, cause):
    save(tmp_path, WRITERS[name])
    edit_tensors(tmp_path, lambda tensors: tensors[f"{UP}.{part}"].view(-1)[-1].fill_(value))
    assert cause in refusal(tmp_path)


def test_a_tensor_that_would_change_the_answer_is_not_skipped(tmp_path):
    save(tmp_path, WRITERS["awq"])
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(96)}))
    assert "act.scales belongs to no awq weight" in refusal(tmp_path)


def test_a_cut_off_file(tmp_path):
    save(tmp_path, WRITERS["awq"])
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in refusal(tmp_path)
