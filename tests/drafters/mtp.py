"""Tiny models with transformers' own MTP head, under their makers' names."""

import re
from functools import partial
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.architectures import save_case
from tests.drafters.checks import Drafted, greedy_texts, teach
from tests.tiny import sharpen

QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "hyper_connection_mixer": "hyper_connection_mixer",
}
# transformers builds the head's norms like those of the last layer.
_ATTENTION_LAST = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}


def save_qwen(case, folder, **changes):
    settings = _ATTENTION_LAST | {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    model = save_case(folder / "model", case, **settings | changes).requires_grad_(False)
    head = taught_head(model)
    add_weights(folder / "model", qwen_weights(head))
    return Drafted(folder, model, partial(draft_logits, model, head))


def qwen_weights(head):
    def renamed(name):
        return re.sub(r"^0\.(\w+)", lambda found: f"mtp.{QWEN_NAMES[found[1]]}", name)

    return {renamed(name): weight for name, weight in head.layers.state_dict().items()}


def save_deepseek(case, folder, **changes):
    model = save_case(folder / "model", case, num_nextn_predict_layers=1, **changes)
    model.requires_grad_(False)
    model.config.num_mtp_layers, model.config.mtp_mlp_layer_types = 1, ["sparse"]
    head, at = taught_head(model), f"model.layers.{model.config.num_hidden_layers}."
    weights = {"embed_tokens.weight": head.embed_tokens.weight.clone()}
    weights["shared_head.head.weight"] = head.shared_head.weight.clone()
    for name, weight in head.layers[0].state_dict().items():
        weights[name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")] = weight
    stacked = (weights.pop(f"mlp.experts.{part}_proj") for part in ("gate_up", "down"))
    for expert, (gate_up, down) in enumerate(zip(*stacked, strict=True)):  # published one by one
        for part, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            weights[f"mlp.experts.{expert}.{part}_proj.weight"] = weight.clone()
    add_weights(folder / "model", {at + name: weight for name, weight in weights.items()})
    return Drafted(folder, model, partial(draft_logits, model, head))


def save_qwen4(case, folder, **changes):
    """The head's indexer has a budget for all tokens, since our head attends to all."""
    settings = _ATTENTION_LAST | {"ple_layer_ids": [1, 2]} | changes
    model = save_case(folder / "model", case, **settings).requires_grad_(False)
    config = model.config
    config.num_mtp_layers, config.mtp_layer_types = 1, ["indexed_attention"]
    with patch.object(config, "indexer_budget", 128):
        head = MtpModel(model, 1)
    add_weights(folder / "model", qwen_weights(taught_head(model, head)))
    return Drafted(folder, model, partial(draft_logits, model, head))


def add_weights(folder, weights):
    path = folder / "model.safetensors"
    stored = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(stored | weights, path, {"format": "pt"})


def taught_head(model, head=None):
    head = (head or MtpModel(model, 1)).eval()
    sharpen(head.layers, seed=1)
    texts = [(ids, length, final_states(model, ids)) for ids, length in greedy_texts(model)]

    def lessons():
        for ids, length, states in texts:
            hidden, _ = run_head(head, ids[:, 1:-1], states[:, :-2])
            yield head.shared_head(hidden[0, length - 1 :]), ids[0, length + 1 :]

    teach(head.layers.parameters(), lessons)
    return head


def final_states(model, ids):
    body = model.get_decoder()
    return with_state(body, lambda: body(ids).last_hidden_state)[1]


def with_state(module, run):
    """Returns the result of `run` and the state: the same, or the streams before their mixer."""
    if (mixer := getattr(module, "hyper_connection_mixer", None)) is None:
        return (result := run()), result
    streams = []
    with mixer.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs)):
        return run(), streams[0]


def run_head(head, ids, states):
    """`ids` are from the second token on, and each of `states` is from one position earlier."""
    positions = torch.arange(1, 1 + ids.shape[1])[None]
    return with_state(head.layers[0], partial(head.forward_layer, 0, states, positions, None, ids))


def draft_logits(model, head, known, depth):
    """transformers drafts one token. For more, its head is given its own last state."""
    ids = torch.tensor([known])
    ids, states, logits = ids[:, 1:], final_states(model, ids[:, :-1]), []
    for _ in range(depth):
        hidden, last = (each[:, -1:] for each in run_head(head, ids, states))
        logits.append(head.shared_head(hidden))
        ids, states = torch.cat([ids, logits[-1].argmax(-1)], 1), torch.cat([states, last], 1)
    return torch.cat(logits, 1)[0]
