"""Tiny models with transformers' own MTP head, under Qwen3.5's names."""

import re
from functools import partial

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.architectures import save_case
from tests.drafters.checks import Drafted, greedy_texts, teach
from tests.tiny import sharpen

_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}
_NEXTN = {ours: theirs for theirs, ours in _QWEN_NAMES.items()} | {"norm": "shared_head_norm"}


def save_qwen(case, folder, **changes):
    settings = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    # transformers builds the head's norms like those of the last layer.
    settings["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    model = save_case(folder / "model", case, **settings | changes).requires_grad_(False)
    head = taught_head(model)
    add_weights(folder / "model", qwen_weights(head))
    return Drafted(folder, model, partial(draft_logits, model, head))


def qwen_weights(head):
    def renamed(name):
        return re.sub(r"^0\.(\w+)", lambda found: f"mtp.{_QWEN_NAMES[found[1]]}", name)

    return {renamed(name): weight for name, weight in head.layers.state_dict().items()}


def add_weights(folder, weights):
    path = folder / "model.safetensors"
    stored = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(stored | weights, path, {"format": "pt"})


def taught_head(model):
    head = MtpModel(model, 1).eval()
    sharpen(head.layers, seed=1)
    texts = [(ids, length, final_states(model, ids)) for ids, length in greedy_texts(model)]

    def lessons():
        for ids, length, states in texts:
            hidden = run_head(head, ids[:, 1:-1], states[:, :-2])
            yield head.shared_head(hidden[0, length - 1 :]), ids[0, length + 1 :]

    teach(head.layers.parameters(), lessons)
    return head


def final_states(model, ids):
    return model.get_decoder()(ids).last_hidden_state


def run_head(head, ids, states):
    """`ids` are from the second token on, and each of `states` is from one position earlier."""
    positions = torch.arange(1, 1 + ids.shape[1])[None]
    return head.forward_layer(0, states, positions, None, input_ids=ids)


def draft_logits(model, head, known, depth):
    """transformers drafts one token. For more, its head is given its own last state."""
    ids = torch.tensor([known])
    ids, states, logits = ids[:, 1:], final_states(model, ids[:, :-1]), []
    for _ in range(depth):
        last = run_head(head, ids, states)[:, -1:]
        logits.append(head.shared_head(last))
        ids, states = torch.cat([ids, logits[-1].argmax(-1)], 1), torch.cat([states, last], 1)
    return torch.cat(logits, 1)[0]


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
