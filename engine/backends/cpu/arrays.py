"""Tensors as the numpy arrays that the native module takes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.batch import Floats
from headrace.engine.backends.quantized import Weight


def floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(_float32(tensor))


def flat_floats(tensor: Tensor | None) -> Floats:
    """The native module takes an empty array for a weight that is not there."""
    return np.empty(0, np.float32) if tensor is None else floats(tensor).reshape(-1)


def rows(tensor: Tensor) -> Floats:
    """Float32 [rows, last dimension]. A view of some columns is not copied."""
    array = _float32(tensor).reshape(-1, tensor.shape[-1])
    apart = array.strides[1] == array.itemsize and array.strides[0] >= array[:1].nbytes
    return array if apart else array.copy()


def weight_array(weight: Weight) -> NDArray[Any]:
    """numpy has no bfloat16, so that goes as int16. MXFP4 goes as bytes."""
    assert isinstance(weight, Tensor)
    if mxfp4.is_packed(weight):
        return weight.flatten(1).contiguous().numpy()
    if weight.dtype == torch.bfloat16:
        return weight.detach().contiguous().view(torch.int16).numpy()
    return floats(weight)


def _float32(tensor: Tensor) -> Floats:
    if tensor.dtype != torch.float32 or tensor.requires_grad:
        tensor = tensor.detach().float()
    return tensor.numpy()
