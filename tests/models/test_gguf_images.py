"""Images through a GGUF model's `mmproj` file: finding it, fetching it and reading it."""

import re
from functools import cache

import numpy as np
import pytest
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType, quants

from headrace.engine.checkpoints.gguf.naming import projectors_beside
from tests.models.checks import load, refusal, start
from tests.models.gguf_files import BYTE_VOCABULARY, File, convert
from tests.models.image_models import (
    PLAIN,
    TOKENS,
    assert_close,
    oracle_for,
    prompt_with,
    save_family,
)
from tests.models.pictures import noise

VOCABULARY = {
    key: BYTE_VOCABULARY[key] + more
    for key, more in [
        ("tokenizer.ggml.tokens", TOKENS),
        ("tokenizer.ggml.token_type", [int(TokenType.CONTROL)] * len(TOKENS)),
    ]
}
PROJECTORS = {"gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
PROJECTORS |= dict.fromkeys(["qwen3_5", "qwen4_exp"], "qwen3vl_merger")
RENAMED = {  # in this order, as llama.cpp's converter names them
    r"^model\.(visual\.blocks|vision_tower\.encoder\.layers)": "v.blk",
    r"^model\.(visual|vision_tower|embed_vision)": "v",
    r"\.linear\.": ".",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"merger\.norm": "post_ln",
    r"v\..*embedding_projection": "mm.input_projection",
    r"patch_embed\.proj|patch_embedder\.input_proj|patch_dense": "patch_embd",
    r"pos_embed\.weight|pos_embedding|patch_embedder\.position_\w+": "position_embd.weight",
    r"patch_ln(\d)": r"patch_norm.\1",
    r"pos_norm": "patch_norm.3",
    r"norm1|input_layernorm": "ln1",
    r"norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"attn\.proj|self_attn\.o_proj": "attn_out",
    r"(?:self_)?attn\.(qkv|\w_norm|\w)(_proj)?": r"attn_\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}


def convert_projector(saved):
    config, tensors = saved.model.config, {}
    for name, weight in saved.model.state_dict().items():
        if "vis" in name:
            for ours, theirs in RENAMED.items():
                name = re.sub(ours, theirs, name)
            tensors[name] = np.atleast_1d(weight.numpy())
    patches = tensors["v.patch_embd.weight"]
    if saved.is_qwen:
        tensors["v.patch_embd.weight"] = patches[:, :, 0]
        tensors["v.patch_embd.weight.1"] = patches[:, :, 1]
    elif config.model_type == "gemma4":
        tensors["v.patch_embd.weight"] = patches.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2)
    else:
        channels_first = np.arange(patches.shape[1]).reshape(-1, 3).T.ravel()
        for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
            tensors[name] = tensors[name][..., channels_first]
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].swapaxes(0, 1)
    sizes = {
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "patch_size": "patch_size",
    }
    stated = {key: getattr(config.vision_config, ours, 0) for key, ours in sizes.items()}
    stated["projection_dim"] = config.text_config.hidden_size
    stated |= {key: list(getattr(saved.processor, key)) for key in ("image_mean", "image_std")}
    metadata = {f".vision.{key}": value for key, value in stated.items()}
    key = ".projector_type" if saved.is_qwen else ".vision.projector_type"
    return File("clip", metadata | {key: PROJECTORS[config.model_type]}, tensors)


def convert_text(saved):
    text = transformers.AutoModelForCausalLM.from_config(saved.model.config.text_config)
    text.model, text.lm_head = saved.model.model.language_model, saved.model.lm_head
    return convert(text, metadata=VOCABULARY)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def of(name):
        saved = save_family(tmp_path_factory.mktemp(name), name)
        return saved, convert_text(saved), convert_projector(saved)

    return of


@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen4-exp", "gemma4-small", "gemma4", "gemma4-unified"]
)
def test_matches_transformers(converted, name, tmp_path):
    saved, text, projector = converted(name)
    if name == "gemma4":  # one of its matrices stays packed
        values = projector.tensors["v.blk.0.attn_q.weight"]
        blocks = quants.quantize(values, Type.Q8_0)
        values[:] = quants.dequantize(blocks, Type.Q8_0)
        projector = projector.changed(tensors={"v.blk.0.attn_q.weight": (blocks, Type.Q8_0)})
    projector.write(tmp_path / "mmproj-F32.gguf")
    images = [noise(0, 120, 60)]  # above the limit, which these files do not state
    limit = 80 if saved.is_qwen else 70
    with start(text.write(tmp_path / "m-Q4_K_M.gguf"), max_image_tokens=limit) as engine:
        (result,) = engine.generate([prompt_with(engine, "See @ here.", images)], PLAIN)
    assert_close(result, oracle_for(saved, images))


def test_a_projector_that_is_missing_or_another_models_leaves_the_text(converted, tmp_path):
    _, text, projector = converted("qwen3_5")
    model, beside = text.write(tmp_path / "m.gguf"), tmp_path / "mmproj.gguf"
    assert "no mmproj file of its own lies beside it" in load(model).info.warnings[-1]
    for other, cause in [
        (projector.changed({".vision.projection_dim": 80}), "a model that is 80 wide"),
        (converted("gemma4")[2], "another family of models: its projector is 'gemma4v'"),
    ]:
        other.write(beside)
        info = load(model).info
        assert info.vision is None
        assert cause in info.warnings[-1]
        assert cause in refusal(model, mmproj=str(beside))
    named = projector.write(tmp_path / "any.bin")
    assert load(model, mmproj=str(named)).info.projector == named


def test_it_is_fetched_with_the_model_or_later_and_once(converted, hub, folder):
    _, text, projector = converted("qwen3_5")
    text.write(folder / "m-Q8_0.gguf")
    for kind in ("F32", "F16"):
        projector.write(folder / f"mmproj-{kind}.gguf")
    hub.lists = True
    assert load("owner/model:Q8_0", language_model_only=True).info.vision is None
    assert hub.downloaded == ["m-Q8_0.gguf"]
    assert load("owner/model:Q8_0").info.vision
    assert hub.downloaded == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    hub.asked.clear()
    assert load("owner/model:Q8_0").info.vision
    assert hub.asked == []
    assert load("owner/model:Q8_0", download_dir=folder.parent / "empty").info.vision
    assert hub.downloaded[2:] == hub.downloaded[:2]


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "Qwen3.5-9B-Q8_0.gguf"], "mmproj-BF16.gguf"),
        (["mmproj-model-f16.gguf", "._mmproj-BF16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-F16.gguf", "Qwen3.6-9B-Q8_0.gguf"], None),
        (["Qwen3.6-9B.gguf", "mmproj-Qwen3.6-9B-f16.gguf"], None),
        (["x.gguf", "mmproj-x.gguf", "Qwen3.5-9B.mmproj-Q8_0.gguf"], "Qwen3.5-9B.mmproj-Q8_0.gguf"),
    ],
)
def test_among_other_models_it_must_bear_its_own_models_name(others, chosen):
    model = "Qwen3.5-9B-UD-Q4_K_XL-00001-of-00002.gguf"
    assert next(iter(projectors_beside(model, [model, *others])), None) == chosen
