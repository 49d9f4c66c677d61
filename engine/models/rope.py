"""Rotary frequencies, and the ways in which checkpoints stretch them to a longer context."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.engine.backends.layers import Rope
from headrace.engine.errors import StartupError

Parameters = Mapping[str, Any]


def build_rope(parameters: Parameters, head_dim: int, context: int) -> Rope:
    """One rotation for the whole `context`: keys are cached rotated, so it may never change."""
    width = int(head_dim * parameters["partial_rotary_factor"])
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    frequencies, scale = float(parameters["rope_theta"]) ** -exponents, 1.0
    match parameters["rope_type"]:
        case "default" | "dynamic":  # which stretches only past the model's context
            pass
        case "linear":
            frequencies /= parameters["factor"]
        case "proportional":  # a whole head's frequencies, of which the slowest stand still
            frequencies = frequencies[: width // 2] ** (width / head_dim)
            frequencies = torch.nn.functional.pad(frequencies, (0, head_dim // 2 - width // 2))
            frequencies /= parameters["factor"]
        case "llama3":
            frequencies = _llama3(frequencies, parameters)
        case "yarn":
            frequencies, scale = _yarn(frequencies, parameters)
        case "longrope":
            frequencies, scale = _longrope(frequencies, parameters, context)
        case other:
            raise StartupError(f"RoPE scaling of the type {other!r} is not supported")
    return Rope(frequencies, scale)


def with_interleaved_axes(rope: Rope, sections: Sequence[int]) -> Rope:
    """Frequencies go to time, rows and columns in turn, as far as `sections` says."""
    axes = torch.zeros(len(rope.frequencies), dtype=torch.int32)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return replace(rope, axes=axes)


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slow each frequency down by `factor`, but for the share of it that is `kept`."""
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))


def _llama3(frequencies: Tensor, parameters: Parameters) -> Tensor:
    turns = parameters["original_max_position_embeddings"] * frequencies / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(frequencies, parameters["factor"], (turns - low) / (high - low))


def _yarn(frequencies: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    count, factor = len(frequencies), parameters["factor"]

    def index_making(turns: float) -> float:
        """Where among the frequencies one turns so often over the original context."""
        radians = parameters["original_max_position_embeddings"] / (turns * math.tau)
        return count * math.log(radians, parameters["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = index_making(parameters.get("beta_fast") or 32)
    slow = index_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * count - 1)
    ramp = (torch.arange(count, dtype=torch.float64) - fast) / (slow - fast or 1e-3)
    own, overall = parameters.get("mscale"), parameters.get("mscale_all_dim")
    scale = magnitude(own) / magnitude(overall) if own and overall else magnitude(1)
    return _blend(frequencies, factor, 1 - ramp), parameters.get("attention_factor") or scale


def _longrope(frequencies: Tensor, parameters: Parameters, context: int) -> tuple[Tensor, float]:
    original = parameters["original_max_position_embeddings"]
    factors = parameters["long_factor" if context > original else "short_factor"]
    scale = math.sqrt(1 + math.log(max(parameters["factor"], 1), original))
    scale = parameters.get("attention_factor") or scale
    return frequencies / frequencies.new_tensor(factors), scale
