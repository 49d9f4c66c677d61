"""Tiny models with a DFlash drafter, in plain torch on the modules of transformers' Qwen3."""

from functools import partial

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from tests.architectures import save_case
from tests.drafters.checks import Drafted, greedy_texts, teach
from tests.tiny import SIZES, sharpen

BLOCK, MASK = 6, 200


class PlainDFlash(transformers.Qwen3Model):
    def __init__(self, config):
        super().__init__(config)
        self.taps, size = config.dflash_config["target_layer_ids"], config.hidden_size
        self.fc = torch.nn.Linear(len(self.taps) * size, size, bias=False)
        self.hidden_norm = Qwen3RMSNorm(size)
        del self.embed_tokens

    def features(self, model, ids):
        outputs = model(ids, output_hidden_states=True).hidden_states  # the embeddings are first
        return torch.cat([outputs[layer + 1] for layer in self.taps], -1)

    def forward(self, model, ids, features, starts):
        """Returns logits [len(starts), BLOCK - 1, V], of the block at each of these positions."""
        blocks = torch.full((len(starts), BLOCK), MASK)
        blocks[:, 0] = ids[0, starts]
        x = model.get_input_embeddings()(blocks.view(1, -1))
        context, earlier = self.hidden_norm(self.fc(features)), torch.arange(features.shape[1])
        owners = starts.repeat_interleave(BLOCK)[:, None]
        places = (starts[:, None] + torch.arange(BLOCK)).flatten()
        positions = torch.cat([earlier, places])
        visible = torch.cat([earlier < owners, owners == owners.T], 1)
        distances = places[:, None] - positions
        for layer in self.layers:
            window = layer.self_attn.sliding_window  # such a layer is causal
            seen = visible & (distances >= 0) & (distances < window) if window else visible
            both = torch.cat([context, layer.input_layernorm(x)], 1)
            x = x + self._attend(layer.self_attn, both, positions, seen)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return model.lm_head(self.norm(x)).view(len(starts), BLOCK, -1)[:, 1:]

    def _attend(self, own, x, positions, seen):
        """Only the last rows of `x` have queries."""
        q, k, v = (
            linear(x).unflatten(-1, (-1, own.head_dim)).transpose(1, 2)
            for linear in (own.q_proj, own.k_proj, own.v_proj)
        )
        turns = self.rotary_emb(x, positions[None])
        q, k = apply_rotary_pos_emb(own.q_norm(q), own.k_norm(k), *turns)
        attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
        return own.o_proj(attend(q[:, :, -len(seen) :], k, v, seen).transpose(1, 2).flatten(2))


def save(case, taps, folder, window=None):
    model = save_case(folder / "model", case).requires_grad_(False)
    config = transformers.Qwen3Config(
        **SIZES,
        head_dim=24,
        layer_types=["sliding_attention" if window else "full_attention", "full_attention"],
        sliding_window=window,
        use_sliding_window=bool(window),
        block_size=BLOCK,
        num_target_layers=model.config.num_hidden_layers,
        dflash_config={"target_layer_ids": taps, "mask_token_id": MASK},
        architectures=["DFlashDraftModel"],
    )
    drafter = sharpen(PlainDFlash(config), seed=1)
    texts = [(ids, length, drafter.features(model, ids)) for ids, length in greedy_texts(model)]

    def lessons():
        for ids, length, features in texts:
            starts = torch.arange(length, ids.shape[1] - 1)
            yield drafter(model, ids, features, starts)[:, 0], ids[0, starts + 1]

    def draft_logits(known, depth):
        ids = torch.tensor([known])
        features = drafter.features(model, ids[:, :-1])
        return drafter(model, ids, features, torch.tensor([len(known) - 1]))[0, :depth]

    teach(drafter.parameters(), lessons)
    config.save_pretrained(folder / "drafter")
    save_file(drafter.state_dict(), folder / "drafter" / "model.safetensors")
    return Drafted(folder, model, draft_logits)
