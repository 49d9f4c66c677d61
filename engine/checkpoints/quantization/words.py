"""Codes packed into int32 words, from the lowest bit up. One may run on into the next word."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.quantized import Bits


def word_count(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [R, words] to uint8 [R, count]."""
    data = _bytes(words)
    if 8 % bits == 0:
        return Bits(data, bits).unpack()[:, :count]
    starts = torch.arange(count) * bits
    data = F.pad(data, (0, 1))
    pairs = data[:, starts // 8].short() | data[:, starts // 8 + 1].short() << 8
    return (pairs >> (starts % 8).short() & (1 << bits) - 1).to(torch.uint8)


def codes_of(words: Tensor, bits: int, count: int) -> Bits:
    """Four and eight bits are our layout as they stand. Others take the next of those."""
    if bits in (4, 8):
        return Bits(_bytes(words)[:, : math.ceil(count * bits / 8)], bits)
    return Bits.of(unpack(words, bits, count), 4 if bits < 4 else 8)


def _bytes(words: Tensor) -> Tensor:
    """By way of one dimension: a single column counts as contiguous whatever its stride."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
