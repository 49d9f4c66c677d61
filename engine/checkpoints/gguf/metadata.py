"""The settings that a GGUF file has under its architecture's name."""

import fnmatch
import json
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from headrace.engine.checkpoints.gguf.container import Header

REQUIRED: Any = object()
IGNORED_SETTINGS = "ignored_gguf_settings"  # a key of `hf_overrides`
# Settings that change nothing for text, or that repeat what the tensors' shapes say.
_WITHOUT_EFFECT = {
    *("vocab_size", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "deepstack_mapping"),
    *("rope.dimension_count_swa", "rope.scaling.finetuned", "expert_feed_forward_length"),
    *("expert_count", "expert_used_count", "rope.freq_base_swa", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scale_linear", "tensor_data_layout"),
}
# Settings that change nothing while they have these values.
_NEUTRAL = {
    "attention.causal": True,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "num_loops": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class Metadata:
    """It notes which keys have been read, so that the others can be refused."""

    def __init__(self, header: "Header", architecture: str) -> None:
        self.header, self.architecture = header, architecture
        prefix = f"{architecture}."
        own = (key for key in header.metadata if key.startswith(prefix))
        self._values = {key.removeprefix(prefix): header.metadata[key] for key in own}
        self._unread = self._values.keys() - _WITHOUT_EFFECT

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        self._unread.discard(key)
        if (value := self._values.get(key, default)) is REQUIRED:
            raise self.header.error(f"has no {self.architecture}.{key}")
        return shortest(value)

    def size(self, key: str, default: Any = REQUIRED, *, least: int = 1) -> int:
        """Some converters write one for each layer."""
        value = self.get(key, default)
        value = value[0] if isinstance(value, list) and len(set(value)) == 1 else value
        if type(value) is not int or value < least:
            raise self.unusable(key)
        return value

    def by_layer(self, key: str, layers: int, default: Any = REQUIRED) -> list[Any]:
        value = self.get(key, default)
        if isinstance(value, list) and len(value) < layers:
            raise self.unusable(key)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def factors(self, name: str, count: int) -> list[float] | None:
        """RoPE's divisors are kept as tensors."""
        if (tensor := self.header.tensors.get(f"{name}.weight")) is None:
            return None
        if tensor.shape != (count,):
            raise self.header.error(f"has {tensor.shape[-1]} values in {name}, and not {count}")
        return self.header.floats(tensor)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.header.tensors:
            raise self.header.error(f"has no tensor named {name}")
        return self.header.tensors[name].shape

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def windows(self, layers: int, period: int) -> dict[str, Any]:
        """As config.json has them. The pattern is a flag for each layer, or the others' period."""
        key = "attention.sliding_window_pattern"
        window = self.size("attention.sliding_window", 0, least=0)
        if isinstance(self.get(key, period), list):
            slides = self.by_layer(key, layers)
        else:
            slides = [(layer + 1) % self.size(key, period) > 0 for layer in range(layers)]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window or None, "layer_types": kinds}

    def ignore(self, *patterns: str) -> None:
        """Passes over settings that are known to change nothing here, such as `rope.*`."""
        self._unread -= {key for each in patterns for key in fnmatch.filter(self._unread, each)}

    def refuse_unread(self) -> None:
        """Any might change the results. In llama.cpp, a number that is 0 has not been set."""
        for key in sorted(self._unread):
            value = self._values[key]
            if value != _NEUTRAL.get(key) and not (value == 0 and value is not False):
                allow = json.dumps({IGNORED_SETTINGS: [key]})
                raise self.unusable(key, f". If it changes nothing, add --hf-overrides '{allow}'")

    def unusable(self, key: str, advice: str = "") -> Exception:
        name = "".join(filter(str.isprintable, f"{self.architecture}.{key}"))
        shown = repr(self._values.get(key))[:80]
        return self.header.error(f"has {name} = {shown}, which is not supported{advice}")


def shortest(value: Any) -> Any:
    """A float32's shortest decimal is what the converter read: 1e-05, not 9.999999747e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
