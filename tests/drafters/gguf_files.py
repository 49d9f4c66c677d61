"""The tiny drafters as llama.cpp's converter writes them."""

import json
from types import SimpleNamespace

import gguf
import transformers
from safetensors.torch import load_file

from tests.drafters.dflash import BLOCK, MASK
from tests.drafters.mtp import QWEN_NAMES
from tests.models.gguf_files import BYTE_VOCABULARY, File, convert

_NEXTN = {ours: theirs for theirs, ours in QWEN_NAMES.items()} | {"norm": "shared_head_norm"}


def with_gguf_head(file, folder):
    """Adds a dense checkpoint's head to its converted `file`, as llama.cpp's converter does."""
    block = file.metadata[".block_count"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, block + 1)
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.startswith("mtp."):
            module, _, ending = name.removeprefix("mtp.").removeprefix("layers.0.").rpartition(".")
            usual = names.get_name(f"model.layers.{block}.{module}")
            theirs = f"blk.{block}.nextn.{_NEXTN[module]}" if module in _NEXTN else usual
            tensors[f"{theirs}.{ending}"] = weight.numpy() + ("norm" in module)
    by_layer = {k: [*v, False] for k, v in file.metadata.items() if "recurrent_layers" in k}
    return file.changed(by_layer | {".block_count": block + 1, ".nextn_predict_layers": 1}, tensors)


def convert_assistant(folder):
    assistant = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights, text = assistant.state_dict(), assistant.config.text_config
    own = {name: weight for name, weight in weights.items() if name.startswith("model.")}
    file = convert(SimpleNamespace(config=text, model=assistant.model, state_dict=lambda: own))
    return file.changed(
        {
            ".embedding_length_out": assistant.config.backbone_hidden_size,
            ".nextn_predict_layers": text.num_hidden_layers,
        },
        {f"nextn.{name}": w.numpy() for name, w in weights.items() if "_projection" in name},
        "gemma4-assistant",
    )


def convert_dflash(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = {
        ".block_count": config["num_hidden_layers"],
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": config["num_key_value_heads"],
        ".attention.key_length": config["head_dim"],
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".attention.sliding_window": config["sliding_window"] or ...,
        ".attention.sliding_window_pattern": ["sliding" in kind for kind in config["layer_types"]],
        ".rope.freq_base": config["rope_parameters"]["rope_theta"],
        ".block_size": BLOCK,
        ".target_layers": [layer + 1 for layer in config["dflash_config"]["target_layer_ids"]],
        "tokenizer.ggml.mask_token_id": MASK,
    }
    usual = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    own = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    tensors = {
        own.get(name) or usual.get_name(f"model.{name}", [".weight"]): weight.numpy()
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    return File("dflash", BYTE_VOCABULARY, tensors).changed(settings)
