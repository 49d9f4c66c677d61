"""What an architecture tells the reader of GGUF files: its settings and its tensors' names there.

Nothing here imports the gguf package, which a model in safetensors should not wait for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.checkpoints.gguf.metadata import Metadata as Metadata

Order = NDArray[np.intp]

GgufConfig = dict[str, Any]
"""The config.json that transformers would have had."""


class ExpectedTensor(NamedTuple):
    """A name with `{}` stands for one tensor for each expert, and its shape counts them first."""

    name: str
    shape: tuple[int, ...]
    optional: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """Where a file has one of our weights, and how to undo what llama.cpp's converter did to it."""

    name: str
    rows: Order | None = None  # each of our rows' place in the file
    columns: Order | None = None
    adjust: Callable[[Tensor], Tensor] | None = None  # takes float32 values to ours
    in_block: bool = True  # if not, the file keeps this weight of a layer outside its blocks
    transposed: bool = False  # the file has its shape reversed, which `adjust` must undo


TensorNames = Mapping[str, str | Source | tuple[str | Source, ...]]
"""From our modules to a file's, of which the first that it has is taken.

Both leave out `.weight` and `.bias`, and the number of a layer: `layers.mlp.up_proj` is `ffn_up`
in each block. For a weight that has no such ending, the file's name is given whole.
"""


@dataclass(frozen=True)
class GgufTranslation:
    name: str  # the file's general.architecture
    tensors: TensorNames | Callable[[GgufConfig], TensorNames]
    # Completes the configuration, which has the settings that all architectures share.
    read_config: Callable[[Metadata, GgufConfig], object] = lambda meta, config: None
    pairs_neighbours: bool = False  # RoPE turns rows 2i and 2i + 1 of a head, not i and i + D/2
    rotates: bool = True  # if not, what the file says of RoPE is there for nothing
    rope_theta: float = 1e4  # if the file has none
    varies_by_layer: bool = False  # so may the KV heads and the MLP's width; the first is taken
    unused: Sequence[str] = ()  # modules that the file may have for nothing
    only_drafts: bool = False  # all its blocks do, for a model whose token table it may lack


@dataclass(frozen=True)
class ProjectorTranslation:
    """How to read an `mmproj` file, which holds an image encoder."""

    name: str  # the file's projector_type
    # From its modules, or whole tensors, to transformers'. `{}` stands for a layer's number.
    names: Mapping[str, str]
    # The wrapper's config.json, from the file's settings and from a way to find a token's id.
    read_config: Callable[[Metadata, Callable[[str], int | None]], GgufConfig]
    # Our weights that the converter has rearranged, each from a way to read the file's tensors.
    restored: Mapping[str, Callable[[Callable[[str], Tensor]], Tensor]]


class GgufCatalog(NamedTuple):
    translations: Mapping[str, tuple[str, GgufTranslation]]  # by their names, with the model type
    expected_tensors: Callable[[GgufConfig], Sequence[ExpectedTensor]]
