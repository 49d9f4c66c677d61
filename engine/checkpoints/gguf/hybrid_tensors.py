"""The tensors of Qwen3.5 and Qwen3-Next in a GGUF file."""

from dataclasses import replace

import numpy as np

from headrace.engine.checkpoints.gguf.pieces import Order, Piece
from headrace.engine.checkpoints.gguf.tensors import TensorMap


class HybridTensorMap(TensorMap):
    def _attention(self, layer: int) -> None:
        config, size = self._config, self._config.head_dim
        if config.is_recurrent(layer):
            self._delta()
            return
        queries, keys = config.heads * size, config.kv_heads * size
        self._projections({"q": 2 * queries, "k": keys, "v": keys})  # each head with its gate
        self._linear("attn_output", "self_attn.o_proj", config.hidden_size, queries)
        for part in "qk":
            self._norm(f"attn_{part}_norm", f"self_attn.{part}_norm", size)

    def _delta(self) -> None:
        config, hidden = self._config, self._config.hidden_size
        heads, size = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        keys = 2 * config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        channels, taps = keys + heads * size, config.size("linear_conv_kernel_dim")
        by_head = self._value_heads()
        values = (by_head[:, None] * size + np.arange(size)).ravel()
        by_channel = np.concatenate([np.arange(keys), keys + values])

        def put(name: str, piece: Piece, order: Order | None = None) -> None:
            is_moved = order is not None and (order != np.arange(len(order))).any()
            self._put(f"linear_attn.{name}", replace(piece, order=order) if is_moved else piece)

        if self._has("ssm_in.weight"):  # early files of Qwen3-Next are as in transformers
            put("in_proj_qkvz.weight", self._take("ssm_in.weight", channels + len(values), hidden))
            put("in_proj_ba.weight", self._take("ssm_ba.weight", 2 * heads, hidden))
        else:
            qkv, z = self._pair("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": len(values)})
            put("in_proj_qkv.weight", qkv, by_channel)
            put("in_proj_z.weight", z, values)
            for part, piece in zip("ba", self._gates(heads), strict=True):
                put(f"in_proj_{part}.weight", piece, by_head)
        convolution = self._take("ssm_conv1d.weight", channels, taps)
        put("conv1d.weight", replace(convolution, shape=(channels, 1, taps)), by_channel)
        put("A_log", replace(self._take("ssm_a", heads), adjust=lambda a: (-a).log()), by_head)
        put("dt_bias", self._take("ssm_dt.bias", heads), by_head)
        put("norm.weight", self._take("ssm_norm.weight", size))  # the one with no offset
        out = self._take("ssm_out.weight", hidden, len(values))
        is_moved = (np.diff(values) != 1).any()
        put("out_proj.weight", replace(out, columns=values) if is_moved else out)

    def _value_heads(self) -> Order:
        """Each one's place in the file. Qwen3.5's has every key head's first, then every second."""
        places = np.arange(self._config.size("linear_num_value_heads"))
        if self._config.values["model_type"] == "qwen3_next":
            return places
        return places.reshape(-1, self._config.size("linear_num_key_heads")).T.ravel()

    def _gates(self, heads: int) -> list[Piece]:
        if not self._has("ssm_ba.weight"):
            return self._pair("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        hidden, key_heads = self._config.hidden_size, self._config.size("linear_num_key_heads")
        both = self._take("ssm_ba.weight", 2 * heads, hidden)
        rows = np.arange(2 * heads).reshape(key_heads, 2, -1)  # Qwen3-Next's, key head by key head
        return [replace(both, shape=(heads, hidden), order=rows[:, i].ravel()) for i in (0, 1)]

    def _pair(self, joined: str, sizes: dict[str, int]) -> list[Piece]:
        """Two matrices, which later converters write as one."""
        hidden = self._config.hidden_size
        if self._has(f"{joined}.weight"):
            both = self._take(f"{joined}.weight", sum(sizes.values()), hidden)
            return both.split(*sizes.values())
        return [self._take(f"{name}.weight", size, hidden) for name, size in sizes.items()]
