"""The types that a GGUF file's tensors can have."""

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from headrace.engine.errors import StartupError


class NewerType(IntEnum):
    """A type that llama.cpp writes, and that the gguf package does not have yet."""

    F8_E4M3 = 43


TensorType = GGMLQuantizationType | NewerType

TYPES: dict[int, TensorType] = {kind.value: kind for kind in (*GGML_QUANT_SIZES, *NewerType)}

BLOCK_SIZES: dict[TensorType, tuple[int, int]] = {NewerType.F8_E4M3: (1, 1)}
"""The values in a block of each type, and its bytes."""
BLOCK_SIZES.update(GGML_QUANT_SIZES.items())


class UnreadableTypeError(StartupError):
    def __init__(self, file: str, tensor: str, kind: object) -> None:
        super().__init__(f"{file} has {tensor!r} in the type {kind}, which cannot be read")
