"""Loads transformers' modules, and hands their large weights to the backend.

What stays in torch (norms, position tables, routers) is float32, as are the activations.
"""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Linear
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.quantized import dequantize
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.models.fallback.placeholder_weights import PlaceholderWeights, real_weight

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ROUTERS = re.compile(r"(^|\.)(gate|router)$")  # a rounded score would choose another expert


class _Packed(nn.Module):
    def __init__(self, backend: Backend, packed: Linear) -> None:
        super().__init__()
        self.backend = backend
        self.packed = packed
        # Models look at a weight's type and device, and at whether there is a bias to re-tie.
        self.weight, self.bias = torch.empty(0, device=backend.device), None


class PackedLinear(_Packed):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        result = self._multiply(rows) if len(rows) else rows  # an expert may get no tokens
        return result.float().view(*x.shape[:-1], self.packed.outputs)

    def _multiply(self, rows: Tensor) -> Tensor:
        return self.backend.linear(rows, self.packed)


class PackedHead(PackedLinear):
    def _multiply(self, rows: Tensor) -> Tensor:
        return self.backend.logits(rows, self.packed)


class PackedEmbedding(_Packed):
    scale = 1.0

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = self.backend.embed(self.packed, token_ids.flatten(), self.scale)
        return rows.view(*token_ids.shape, -1)


class PackedExperts(nn.Module):
    """Stands in for transformers' stacked experts. A token's experts are summed in index order."""

    def __init__(self, backend: Backend, stacked: Any) -> None:
        super().__init__()
        self._gate_up = self._unstack(backend, stacked, "gate_up_proj")
        self._down = self._unstack(backend, stacked, "down_proj")
        self._apply_gate = stacked._apply_gate

    @staticmethod
    def fits(module: nn.Module) -> bool:
        is_stacked = hasattr(module, "_apply_gate") and getattr(module, "has_gate", False)
        return is_stacked and not getattr(module, "has_post_expert_norm", False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], and each token's experts and their weights, [T, k]."""
        result = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, places = torch.where(top_k_index == expert)
            inner = self._apply_gate(self._gate_up[expert](hidden_states[tokens]))
            weighted = self._down[expert](inner) * top_k_weights[tokens, places, None]
            result.index_add_(0, tokens, weighted)  # hashed routing can name an expert twice
        return result

    @staticmethod
    def _unstack(backend: Backend, stacked: Any, name: str) -> list[PackedLinear]:
        weights = stacked._parameters.pop(name).detach()
        weights = weights.mT if stacked.is_transposed else weights
        biases = stacked._parameters.pop(f"{name}_bias") if stacked.has_bias else None
        return [
            PackedLinear(backend, _pack(backend, weight, None if biases is None else biases[i]))
            for i, weight in enumerate(weights)
        ]


def load_pretrained(
    kind: Any,
    config: Any,
    checkpoint: Checkpoint,
    *,
    unused: str = "$^",
    widen_all: bool = False,
    **options: Any,
) -> Any:
    """The model in its stored type, so that its weights are mapped but not yet read.

    Weights that match `unused` may be absent. transformers would make any other up at random.
    Unless `widen_all` is set, quantized weights are zeros until the model is packed.
    """
    plain = [
        stored for name, stored in checkpoint.tensors.items() if name not in checkpoint.quantized
    ]
    largest = max(plain, key=lambda stored: math.prod(stored.shape))
    dtype = _DTYPES.get(largest.dtype, torch.float32)
    placeholders = PlaceholderWeights(checkpoint, dtype, widen_all=widen_all)
    while True:
        state = placeholders.state_dict()
        model = _from_pretrained(
            kind, unused, config=config, state_dict=state, dtype=dtype, **options
        )
        if placeholders.settle(model):
            break
    checkpoint.warnings = tuple(dict.fromkeys(checkpoint.warnings + placeholders.warnings))
    return model


def _from_pretrained(kind: Any, unused: str, **options: Any) -> Any:
    with quiet():
        model, report = kind.from_pretrained(
            None, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"{name} has the shape {list(stored)}, but config.json implies {list(implied)}"
        )
    if missing := sorted(name for name in report["missing_keys"] if not re.search(unused, name)):
        raise StartupError(f"the checkpoint has no weight named {missing[0]}")
    return model


def pack_tables(model: Any, backend: Backend, keep: Collection[nn.Module] = ()) -> None:
    """The token embedding and the head, which are one table if they are tied."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    table = None
    is_plain = type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")
    if is_plain and embedding not in keep:
        table = backend.pack(real_weight(embedding.weight), lookup=True)
        lookup = PackedEmbedding(backend, table)
        scale = getattr(embedding, "embed_scale", 1.0)
        lookup.scale = float(getattr(embedding, "scalar_embed_scale", scale))  # not rounded
        model.set_input_embeddings(lookup)
    if type(head) is nn.Linear and head not in keep:
        if table is None or head.weight is not embedding.weight or head.bias is not None:
            table = _pack(backend, head.weight, head.bias)
        model.set_output_embeddings(PackedHead(backend, table))


def pack_layers(root: nn.Module, backend: Backend, keep: Collection[nn.Module] = ()) -> int:
    """Each original is dropped once packed. Returns how many weights a token is multiplied by."""
    multiplied = 0
    for name in [name for name, _ in root.named_modules() if name and not _ROUTERS.search(name)]:
        try:
            module: Any = root.get_submodule(name)
        except AttributeError:  # it was inside a module that has been replaced
            continue
        if type(module) in (nn.Linear, Conv1D) and module not in keep:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            multiplied += weight.numel()
            root.set_submodule(name, PackedLinear(backend, _pack(backend, weight, module.bias)))
        elif PackedExperts.fits(module):
            each = module.gate_up_proj[0].numel() + module.down_proj[0].numel()
            multiplied += each * getattr(module.config, "num_experts_per_tok", 1)
            root.set_submodule(name, PackedExperts(backend, module))
    to_float32(root, backend)
    return multiplied


def check_room_for_float32(root: nn.Module, device: torch.device) -> None:
    """The check before loading counted these weights at the backend's own, narrower type."""
    needed = torch.float32.itemsize * sum(weight.numel() for weight in root.parameters())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    if needed > free:
        raise StartupError(
            f"not enough memory: this architecture keeps {needed >> 20} MiB of weights in float32,"
            f" and {max(free, 0) >> 20} MiB are free on {device}"
        )


def to_float32(root: nn.Module, backend: Backend) -> None:
    check_room_for_float32(root, backend.device)
    for parameter in root.parameters():  # copied, so that nothing still leans on the file
        dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
        parameter.data = dequantize(real_weight(parameter)).to(backend.device, dtype, copy=True)
    root.to(backend.device, torch.float32).eval().requires_grad_(False)


def _pack(backend: Backend, weight: Tensor, bias: Tensor | None) -> Linear:
    real = real_weight(weight)
    real = real.contiguous() if isinstance(real, Tensor) else real
    return backend.pack(real, None if bias is None else bias.detach())


@contextmanager
def quiet() -> Iterator[None]:
    """What transformers would report at length is checked here, and said in one line."""
    verbosity, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showed_progress:
            logging.enable_progress_bar()
