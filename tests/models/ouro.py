"""A random checkpoint in Ouro's format, and that model in plain arithmetic, without a cache.

Nothing here comes from the engine.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.tiny import SIZES, VOCAB, save_tokenizer

PASSES, LAYERS, HIDDEN, MLP, HEADS, THETA = 4, 2, 64, 112, 4, 1e6
NORMS = [f"{kind}_layernorm{end}" for kind in ("input", "post_attention") for end in ("", "_2")]


def save_ouro(folder):
    shapes = {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "model.norm.weight": (HIDDEN,),
        "model.early_exit_gate.weight": (1, HIDDEN),
        "lm_head.weight": (VOCAB, HIDDEN),
    }
    for at in (f"model.layers.{layer}" for layer in range(LAYERS)):
        shapes |= {f"{at}.self_attn.{part}_proj.weight": (HIDDEN, HIDDEN) for part in "qkvo"}
        shapes |= {f"{at}.mlp.{part}_proj.weight": (MLP, HIDDEN) for part in ("gate", "up")}
        shapes |= {f"{at}.mlp.down_proj.weight": (HIDDEN, MLP)}
        shapes |= {f"{at}.{norm}.weight": (HIDDEN,) for norm in NORMS}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[name] = noise * 1.5 / shape[1] ** 0.5 if len(shape) > 1 else 1 + 0.2 * noise
        if name.endswith("_2.weight"):  # or eight layers in a row would magnify rounding
            weights[name] *= 0.3
    weights["model.early_exit_gate.bias"] = torch.tensor([-0.5])
    save_file(weights, folder / "model.safetensors")
    config = SIZES | {
        "model_type": "ouro",
        "architectures": ["OuroForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_ouro.OuroConfig"},
        "num_key_value_heads": HEADS,
        "rms_norm_eps": 1e-6,
        "rope_theta": THETA,
        "tie_word_embeddings": False,
        "total_ut_steps": PASSES,
        "early_exit_threshold": 1.0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration_ouro.py").write_text("raise SystemExit('remote code ran')")
    save_tokenizer(folder)
    return {name.removesuffix(".weight"): weight.double() for name, weight in weights.items()}


class Ouro:
    """An oracle. `depths` holds the passes that each token of its last call took."""

    def __init__(self, weights, threshold=1.0, shared=False):
        self.weights, self.threshold, self.shared = weights, threshold, shared

    def __call__(self, ids, prompt_length):
        # versions[token][pass][layer] is that token's key and value, for the passes that it ran.
        versions, finals = [], []
        for position, token in enumerate(ids):
            x, staying = self.weights["model.embed_tokens"][token], 1.0
            versions.append([])
            for depth in range(1, PASSES + 1):
                versions[-1].append([])
                for layer in range(LAYERS):
                    x = self._layer(x, layer, depth, versions)
                x = self._norm(x, "model.norm")
                gate = self.weights["model.early_exit_gate"] @ x
                staying *= 1 - float((gate + self.weights["model.early_exit_gate.bias"]).sigmoid())
                may_exit = position >= prompt_length and depth >= 2 and self.threshold < 1
                if may_exit and 1 - staying >= self.threshold:
                    break
            finals.append(x)
        self.depths = [len(passes) for passes in versions]
        return (torch.stack(finals) @ self.weights["lm_head"].T).log_softmax(-1).float()

    def _layer(self, x, layer, depth, versions):
        at, position = f"model.layers.{layer}", len(versions) - 1
        normed = self._norm(x, f"{at}.input_layernorm")
        q, k, v = (
            (self.weights[f"{at}.self_attn.{part}_proj"] @ normed).view(HEADS, -1) for part in "qkv"
        )
        versions[-1][-1].append(torch.stack([_turn(k, position), v]))
        # A shared layer holds each token's latest pass; otherwise it is this pass, if it ran.
        wanted = PASSES if self.shared else depth
        keys, values = torch.stack([p[min(wanted, len(p)) - 1][layer] for p in versions], dim=2)
        scores = (keys @ _turn(q, position)[:, :, None]) / q.shape[1] ** 0.5  # [heads, tokens, 1]
        mixed = (scores.softmax(dim=1) * values).sum(dim=1).flatten()
        x = x + self._norm(self.weights[f"{at}.self_attn.o_proj"] @ mixed, f"{at}.{NORMS[1]}")
        normed = self._norm(x, f"{at}.post_attention_layernorm")
        gate, up, down = (self.weights[f"{at}.mlp.{part}_proj"] for part in ("gate", "up", "down"))
        return x + self._norm(down @ (F.silu(gate @ normed) * (up @ normed)), f"{at}.{NORMS[3]}")

    def _norm(self, x, name):
        return x / (x.square().mean() + 1e-6).sqrt() * self.weights[name]


def _turn(x, position):
    """Each head's halves are the real and imaginary parts of numbers that turn with position."""
    real, imaginary = x.chunk(2, dim=1)
    half = real.shape[1]
    angles = position * THETA ** (-torch.arange(half).double() / half)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=1)
