"""Where a GGUF file has each of transformers' weights, and how llama.cpp's converter left it."""

import re
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headrace.engine.checkpoints.gguf.container import Header
from headrace.engine.checkpoints.gguf.pieces import Piece
from headrace.engine.models.config import ModelConfig

# What the configuration has taken in, and the rotation tables that early converters wrote.
_NOT_WEIGHTS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|.*\.attn_rot_embd")
_BLOCK = re.compile(r"blk\.(\d+)\.")


class TensorMap:
    """Checks every name and shape before any weight is read, and that no tensor is left over."""

    def __init__(self, header: Header, config: ModelConfig, *, pairs_neighbours: bool) -> None:
        self._header, self._config, self._pairs_neighbours = header, config, pairs_neighbours
        self._left = {name for name in header.tensors if not _NOT_WEIGHTS.fullmatch(name)}
        self._pieces: dict[str, Piece] = {}
        self._block = self._at = ""  # what the present layer's names start with, theirs and ours

    def build(self, skipped_layers: range) -> dict[str, Piece]:
        config = self._config
        self._ends()
        for layer in range(config.layers):
            self._block, self._at = f"blk.{layer}.", f"model.layers.{layer}."
            self._layer(layer)
        for name in sorted(self._left):
            if not ((block := _BLOCK.match(name)) and int(block[1]) in skipped_layers):
                raise self._header.error(f"has the tensor {name!r}, which its model has no use for")
        return self._pieces

    def _has(self, name: str) -> bool:
        return self._block + name in self._header.tensors

    def _take(self, name: str, *shape: int) -> Piece:
        name = self._block + name
        if (tensor := self._header.tensors.get(name)) is None:
            raise self._header.error(f"has no tensor named {name}")
        if [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise self._header.error(
                f"has {name} in the shape {list(tensor.shape)}, "
                f"but its metadata implies {list(shape)}"
            )
        self._left.discard(name)
        return Piece.of(replace(tensor, shape=shape))

    def _put(self, name: str, piece: Piece) -> None:
        self._pieces[self._at + name] = piece

    def _linear(self, theirs: str, ours: str, outputs: int, inputs: int) -> None:
        self._put(f"{ours}.weight", self._take(f"{theirs}.weight", outputs, inputs))
        if self._has(f"{theirs}.bias"):
            self._put(f"{ours}.bias", self._take(f"{theirs}.bias", outputs))

    def _norm(self, theirs: str, ours: str, size: int | None = None) -> None:
        """The converter has added what the family adds to a norm's weight."""
        piece = self._take(f"{theirs}.weight", size or self._config.hidden_size)
        if offset := self._config.family.norm_offset:
            piece = replace(piece, adjust=lambda values: values - offset)
        self._put(f"{ours}.weight", piece)

    def _ends(self) -> None:
        table = (self._config.vocab_size, self._config.hidden_size)
        self._put("model.embed_tokens.weight", self._take("token_embd.weight", *table))
        self._norm("output_norm", "model.norm")
        if self._has("output.weight"):
            self._put("lm_head.weight", self._take("output.weight", *table))

    def _layer(self, layer: int) -> None:
        config, family = self._config, self._config.family
        self._norm("attn_norm", "input_layernorm")
        if family.branch_norms:
            self._norm("post_attention_norm", family.branch_norms[0])
            self._norm("post_ffw_norm", family.branch_norms[1])
        is_renamed = self._has("post_attention_norm.weight") and not family.branch_norms
        self._norm("post_attention_norm" if is_renamed else "ffn_norm", family.mlp_norm)
        self._attention(layer)
        if config.has_experts(layer):
            self._experts(config.experts, config.expert_size)
        else:
            self._mlp(config.mlp_size)

    def _attention(self, layer: int) -> None:
        config, size = self._config, self._config.head_dim
        queries, keys = config.heads * size, config.kv_heads * size
        if config.family.fused:
            self._linear("attn_qkv", "self_attn.qkv_proj", queries + 2 * keys, config.hidden_size)
        else:
            self._projections({"q": queries, "k": keys, "v": keys})
        self._linear("attn_output", "self_attn.o_proj", config.hidden_size, queries)
        for part in "qk" if config.family.head_norms else "":
            self._norm(f"attn_{part}_norm", f"self_attn.{part}_norm", size)
        if config.family.learned_sinks:
            self._put("self_attn.sinks", self._take("attn_sinks.weight", config.heads))

    def _projections(self, sizes: dict[str, int]) -> None:
        for suffix, inputs in (("weight", [self._config.hidden_size]), ("bias", [])):
            if self._has(fused := f"attn_qkv.{suffix}"):
                pieces = self._take(fused, sum(sizes.values()), *inputs).split(*sizes.values())
            elif inputs or any(self._has(f"attn_{part}.bias") for part in sizes):
                pieces = [self._take(f"attn_{p}.{suffix}", n, *inputs) for p, n in sizes.items()]
            else:
                continue
            for part, piece in zip(sizes, pieces, strict=True):
                if self._pairs_neighbours and part != "v":
                    pairs = np.arange(sizes[part]).reshape(-1, self._config.head_dim // 2, 2)
                    piece = replace(piece, order=pairs.swapaxes(1, 2).ravel())
                self._put(f"self_attn.{part}_proj.{suffix}", piece)

    def _mlp(self, inner: int, theirs: str = "", ours: str = "mlp") -> None:
        hidden = self._config.hidden_size
        if self._config.family.fused:
            self._linear("ffn_up", f"{ours}.gate_up_proj", 2 * inner, hidden)
        else:
            self._linear(f"ffn_gate{theirs}", f"{ours}.gate_proj", inner, hidden)
            self._linear(f"ffn_up{theirs}", f"{ours}.up_proj", inner, hidden)
        self._linear(f"ffn_down{theirs}", f"{ours}.down_proj", hidden, inner)

    def _experts(self, count: int, inner: int) -> None:
        hidden = self._config.hidden_size
        self._linear("ffn_gate_inp", "mlp.gate", count, hidden)
        self._expert_matrices("mlp.experts", count, inner)
        if shared := self._config.shared_expert_size:
            self._mlp(shared, "_shexp", "mlp.shared_expert")
            self._linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, hidden)
        if self._config.family.interleaves_gate:
            gate, up = (self._take(f"ffn_{p}_exps.bias", count, inner) for p in ("gate", "up"))

            def interleave(values: Tensor) -> Tensor:
                return torch.stack([values, up.values().float()], 2)

            both = replace(gate, shape=(count, 2 * inner), adjust=interleave)
            self._put("mlp.experts.gate_up_proj_bias", both)
            self._put("mlp.experts.down_proj_bias", self._take("ffn_down_exps.bias", count, hidden))

    def _expert_matrices(self, ours: str, count: int, inner: int) -> None:
        """One by one, so that each is mapped alone and can stay packed."""
        hidden = self._config.hidden_size
        if self._has(fused := "ffn_gate_up_exps.weight"):
            both = self._take(fused, count, 2 * inner, hidden).experts()
            gates, ups = ([each.split(inner, inner)[half] for each in both] for half in (0, 1))
        else:
            gates = self._take("ffn_gate_exps.weight", count, inner, hidden).experts()
            ups = self._take("ffn_up_exps.weight", count, inner, hidden).experts()
        downs = self._take("ffn_down_exps.weight", count, hidden, inner).experts()
        if self._config.values.get("enable_moe_block"):
            # Gemma 4 folds a scale into each, which MXFP4's powers of two cannot hold.
            downs = [replace(piece, is_expert=False) for piece in downs]
        for part, pieces in {"gate": gates, "up": ups, "down": downs}.items():
            for number, piece in enumerate(pieces):
                self._put(f"{ours}.{number}.{part}_proj.weight", piece)


class Gemma4TensorMap(TensorMap):
    def _ends(self) -> None:
        super()._ends()
        config, size = self._config, self._config.values["hidden_size_per_layer_input"]
        if width := size * config.layers:
            table = self._take("per_layer_token_embd.weight", config.vocab_size, width)
            self._put("model.embed_tokens_per_layer.weight", table)
            projection = "model.per_layer_model_projection"
            self._linear("per_layer_model_proj", projection, width, config.hidden_size)
            self._norm("per_layer_proj_norm", "model.per_layer_projection_norm", size)

    def _layer(self, layer: int) -> None:
        config, values, hidden = self._config, self._config.values, self._config.hidden_size
        shares = layer >= config.layers - values["num_kv_shared_layers"]
        self._norm("attn_norm", "input_layernorm")
        self._norm("post_attention_norm", "post_attention_layernorm")
        self._norm("ffn_norm", "pre_feedforward_layernorm")
        self._norm("post_ffw_norm", "post_feedforward_layernorm")
        self._put("layer_scalar", self._take("layer_output_scale.weight", 1))
        self._own_attention(layer, shares=shares)
        self._mlp(config.mlp_size * (2 if shares and values["use_double_wide_mlp"] else 1))
        if size := values["hidden_size_per_layer_input"]:
            self._linear("inp_gate", "per_layer_input_gate", size, hidden)
            self._linear("proj", "per_layer_projection", hidden, size)
            self._norm("post_norm", "post_per_layer_input_norm")
        if values.get("enable_moe_block"):
            self._experts(values["num_experts"], values["moe_intermediate_size"])

    def _own_attention(self, layer: int, *, shares: bool) -> None:
        config = self._config
        full = config.values["per_layer_config"].get(str(layer), {})
        size = full.get("head_dim", config.head_dim)
        keys = full.get("num_key_value_heads", config.kv_heads) * size
        sizes = {"q": config.heads * size, "k": keys, "v": keys}
        if full and config.values["attention_k_eq_v"]:
            del sizes["v"]
        if shares:  # some files keep keys and values that such a layer never uses
            self._left -= {f"{self._block}attn_{part}.weight" for part in ("k", "v", "k_norm")}
            sizes = sizes if self._has("attn_qkv.weight") else {"q": sizes["q"]}
        else:
            self._norm("attn_k_norm", "self_attn.k_norm", size)
        self._projections(sizes)
        self._norm("attn_q_norm", "self_attn.q_norm", size)
        self._linear("attn_output", "self_attn.o_proj", config.hidden_size, sizes["q"])

    def _experts(self, count: int, inner: int) -> None:
        hidden = self._config.hidden_size
        self._linear("ffn_gate_inp", "router.proj", count, hidden)
        self._put("router.scale", self._take("ffn_gate_inp.scale", hidden))
        self._put("router.per_expert_scale", self._take("ffn_down_exps.scale", count))
        self._norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
        self._norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
        self._norm("post_ffw_norm_2", "post_feedforward_layernorm_2")
        self._expert_matrices("experts", count, inner)
