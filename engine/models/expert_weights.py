"""Reads one layer's mixture of experts, in each layout that checkpoints have for it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Backend, Experts
from headrace.engine.backends.layers import Expert, Router
from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.models.config import ModelConfig

_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate", "router", "router.layer")
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

_Rows = TypeVar("_Rows", Tensor, Weight)

Reader = Callable[[int], tuple[Weight, Weight, Weight]]
"""An expert's gate [I, H], up [I, H] and down [H, I], by its number."""


def load_experts(
    checkpoint: Checkpoint, config: ModelConfig, backend: Backend, layer: str
) -> Experts:
    """`layer` is what the names of the layer's weights start with."""
    places = ((f"{layer}.{block}", router) for block in _BLOCKS for router in _ROUTERS)
    found = (place for place in places if "{}.{}.weight".format(*place) in checkpoint)
    at, router = next(found, (f"{layer}.mlp", "gate"))
    count, hidden, inner = config.experts, config.hidden_size, config.expert_size
    read, activation = _reader(checkpoint, config, at), config.activation
    assert activation is not None

    def bias(name: str, *shape: int) -> Tensor | None:
        stored = f"{at}.{name}" in checkpoint
        return checkpoint.weight(f"{at}.{name}", *shape) if stored else None

    gate_up_bias = bias("experts.gate_up_proj_bias", count, 2 * inner)
    down_bias = bias("experts.down_proj_bias", count, hidden)

    def expert(number: int) -> Expert:
        first = None if gate_up_bias is None else torch.cat(_split(gate_up_bias[number], config))
        second = None if down_bias is None else down_bias[number]
        return Expert(*read(number), first, second)

    weight = checkpoint.weight(f"{at}.{router}.weight", count, hidden)
    rule = (config.chosen_experts, config.renormalizes)
    routing = Router(weight, bias(f"{router}.bias", count), *rule)
    return backend.pack_experts(routing, [expert(number) for number in range(count)], activation)


def _reader(checkpoint: Checkpoint, config: ModelConfig, at: str) -> Reader:
    for gate_up, down in _STACKED:
        if f"{at}.{gate_up}_blocks" in checkpoint:
            return _mxfp4(checkpoint, config, f"{at}.{gate_up}", f"{at}.{down}")
        if f"{at}.{gate_up}" in checkpoint:
            return _stacked(checkpoint, config, f"{at}.{gate_up}", f"{at}.{down}")
    stored = (names for names in _SEPARATE if f"{at}.experts.0.{names[0]}.weight" in checkpoint)
    gate, up, down = next(stored, _SEPARATE[0])
    hidden, inner = config.hidden_size, config.expert_size
    return lambda number: (
        checkpoint.matrix(f"{at}.experts.{number}.{gate}.weight", inner, hidden),
        checkpoint.matrix(f"{at}.experts.{number}.{up}.weight", inner, hidden),
        checkpoint.matrix(f"{at}.experts.{number}.{down}.weight", hidden, inner),
    )


def _stacked(checkpoint: Checkpoint, config: ModelConfig, gate_up: str, down: str) -> Reader:
    count, hidden, inner = config.experts, config.hidden_size, config.expert_size
    # gpt-oss keeps inputs first, and so did Qwen3-VL once. The two cannot both be square.
    shapes = [checkpoint.tensors[name].shape for name in (gate_up, down) if name in checkpoint]
    transposed = shapes == [(count, hidden, 2 * inner), (count, inner, hidden)]
    first = checkpoint.matrices(gate_up, count, 2 * inner, hidden, transposed=transposed)
    second = checkpoint.matrices(down, count, hidden, inner, transposed=transposed)
    return lambda number: (*_split(first[number], config), second[number])


def _mxfp4(checkpoint: Checkpoint, config: ModelConfig, gate_up: str, down: str) -> Reader:
    def reader(name: str, outputs: int, inputs: int) -> Callable[[int], Tensor]:
        shape = (config.experts, outputs, inputs // mxfp4.BLOCK)
        codes = checkpoint.weight(f"{name}_blocks", *shape, mxfp4.BLOCK // 2)
        exponents = checkpoint.weight(f"{name}_scales", *shape)
        if inputs % mxfp4.BLOCK or not all(map(mxfp4.is_packed, (codes, exponents))):
            raise StartupError(f"{name} is not in whole blocks of MXFP4 bytes")
        return lambda number: mxfp4.join(codes[number], exponents[number])

    first = reader(gate_up, 2 * config.expert_size, config.hidden_size)
    second = reader(down, config.hidden_size, config.expert_size)
    return lambda number: (*_split(first(number), config), second(number))


def _split(gate_up: _Rows, config: ModelConfig) -> tuple[_Rows, _Rows]:
    if config.family.interleaves_gate:
        return gate_up[::2], gate_up[1::2]
    return gate_up[: config.expert_size], gate_up[config.expert_size :]
