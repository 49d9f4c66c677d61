"""GPTQ: (code - zero) * scale, where `g_idx` names each input's group."""

from typing import NamedTuple

from torch import Tensor

from headrace.engine.backends.quantized import IntegerWeight, Scales
from headrace.engine.checkpoints.quantization.base import (
    FLOATS,
    Config,
    Entry,
    Format,
    Grid,
    Tensors,
    pattern,
)
from headrace.engine.checkpoints.quantization.words import codes_of, unpack, word_count


class _Scheme(NamedTuple):
    bits: int
    group: int | None
    act_order: bool
    symmetric: bool

    @classmethod
    def read(cls, config: Config) -> "_Scheme":
        return cls(
            config.choice(("bits", "wbits"), (2, 3, 4, 8)),
            config.group_size("group_size", default=128),
            bool(config.values.get("desc_act")),
            bool(config.values.get("sym", True)),
        )


class Gptq(Format):
    name = "gptq"

    def __init__(self, config: Config) -> None:
        version = config.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        config.choice(("pack_dtype",), ("int32",), "int32")
        config.refuse("is_marlin_format", "rotation")
        self._is_v1, self._scheme = version == "gptq", _Scheme.read(config)
        dynamic = config.inner("dynamic")  # GPTQModel's rules for some modules; "-:" skips them
        self._rules = [
            (pattern(rule.removeprefix("+:")), _Scheme.read(config.overridden(dynamic.inner(rule))))
            for rule in dynamic.values
            if not rule.startswith("-:")
        ]

    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        return tensor.removesuffix("qweight") + "weight" if tensor.endswith(".qweight") else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        at = weight.removesuffix(".weight")
        scheme = next((own for rule, own in self._rules if rule.match(at)), self._scheme)
        words, outputs = tensors.shape(f"{at}.qweight", "I32")
        bits = scheme.bits
        grid = Grid.of(outputs, inputs := words * 32 // bits, 1, scheme.group)
        tensors.check(f"{at}.scales", [(grid.groups, outputs)], *FLOATS)
        tensors.check(f"{at}.qzeros", [(grid.groups, word_count(outputs, bits))], "I32")
        if indexed := scheme.act_order or f"{at}.g_idx" in tensors:
            tensors.check(f"{at}.g_idx", [(inputs,)], "I32", "I64")

        def read() -> IntegerWeight:
            codes = codes_of(tensors.read(f"{at}.qweight").T, bits, inputs)
            scales = Scales(tensors.scales(f"{at}.scales").T.contiguous(), grid.group)
            zeros, middle = self._zeros(tensors.read(f"{at}.qzeros"), bits, outputs), 1 << bits - 1
            shared = scheme.symmetric and bool((zeros == middle).all())
            plain = IntegerWeight(inputs, grid.group, codes, scales, middle if shared else zeros)
            return plain.regrouped(tensors.groups(f"{at}.g_idx", grid.groups)) if indexed else plain

        return Entry(grid.shape, grid.nbytes(bits), read)

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        """int32 [G, words] to uint8 [N, G]. Version 1 stores each zero less one."""
        if not self._is_v1:
            zeros = unpack(words, bits, outputs)
        elif bits == 3:
            zeros = unpack(words, bits, outputs) + 1 & 7
        else:  # the ones were taken from a whole word, so a zero of 0 borrowed from its neighbour
            zeros = unpack(words + sum(1 << at for at in range(0, 32, bits)), bits, outputs)
        return zeros.T.contiguous()
