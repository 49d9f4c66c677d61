"""Facts about a loaded model that scheduling and the gateway need, free of tensors."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOST = "cpu"  # as the name of a device


@dataclass(frozen=True, kw_only=True)
class TileLayout:
    """An image is cut into squares of one size by the model's own processor, in float32."""

    tokens: int  # of each tile
    shape: tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True, kw_only=True)
class GridLayout:
    """An image is resized to whole cells, each of which is a token, as uint8 [height, width, 3]."""

    cell: int  # pixels a side
    least_pixels: int | None  # None: every image is scaled to `most_pixels`
    most_pixels: int
    low_detail_tokens: int
    longest_side: int | None = None  # in tokens
    before: tuple[int, ...] = ()  # the tokens around an image's, which the template leaves out
    after: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        """The most of one image."""
        return max(1, self.most_pixels // self.cell**2)


@dataclass(frozen=True, kw_only=True)
class EncoderCost:
    """An image goes through each stage in slices, between which a step may end."""

    token_flops: int
    pair_flops: int  # of attention, for two of an image's tokens
    stages: int
    slice_tokens: int

    def flops(self, tokens: int) -> int:
        return tokens * (self.token_flops + tokens * self.pair_flops)

    def slices(self, tokens: int) -> int:
        return self.stages * -(-tokens // self.slice_tokens)


@dataclass(frozen=True, kw_only=True)
class VisionInfo:
    image_token_id: int
    layout: TileLayout | GridLayout
    cost: EncoderCost
    grid_positions: bool = False  # the decoder turns an image's tokens by their row and column
    two_way: bool = False  # they see each other in some layers, so one step must take them all
    looked_up_id: int | None = None  # what other tables than the main one take them for

    @property
    def unsplit_tokens(self) -> int:
        """The most tokens of a prompt that cannot be split between steps."""
        return self.layout.tokens if self.two_way else 0


@dataclass(frozen=True, kw_only=True)
class ClassifierInfo:
    labels: tuple[str, ...]  # a reranker has one
    exclusive: bool  # a softmax over the labels, and not a sigmoid of each
    separator_id: int | None  # what follows the first of these is a pair's second segment
    templated: bool = False  # its own chat template frames a pair, even one that is meant for chat


@dataclass(frozen=True, kw_only=True)
class OwnCacheInfo:
    """A model that keeps one cache object for each sequence, which no other can share."""

    least_tokens: int  # that every sequence is charged, to pay for the part of fixed size
    resumes_in_chunks: bool  # if not, each token after a prompt's first chunk takes a whole pass


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    folder: Path  # or a GGUF file
    architecture: str  # transformers' class name
    model_type: str
    vocab_size: int  # rows of the embedding table, and the width of the logits
    hidden_size: int
    context_length: int
    body_parameters: int  # weights that one token is multiplied by, the head excluded
    attention_width: int  # layers * heads * head size
    eos_token_ids: frozenset[int] = frozenset()
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)  # generation_config.json
    generates: bool = True  # False for an encoder, which takes each prompt whole and caches none
    prefix_cacheable: bool = True
    output_cacheable: bool = True  # a generated token's keys and values are those of a prompt's
    rotary: bool = True  # positions are relative, so a windowed session can outrun the context
    passes: int = 1  # of a looped model
    own_cache: OwnCacheInfo | None = None
    vision: VisionInfo | None = None
    projector: Path | None = None  # the file of a GGUF model's image encoder
    classifier: ClassifierInfo | None = None  # then a prompt's embedding is its labels' logits
    is_embedder: bool = False  # its files say how to pool, so its vectors can score a pair
    default_prompt: str = ""  # goes before each text that is embedded or scored
    path: str = "tuned"  # how it runs and what it lacks there, for the ready message
    precision: str | None = None  # the checkpoint's own name for it, if the weights stay quantized
    warnings: tuple[str, ...] = ()  # about the checkpoint

    @property
    def token_parameters(self) -> int:
        """Counts the weights that one token is multiplied by, the head included."""
        return self.body_parameters + self.vocab_size * self.hidden_size


@dataclass(frozen=True)
class Limits:
    """The options that were left open, as they were settled at start-up."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    cache_blocks: int
    cache_bytes: int
    cache_groups: int = 1  # a token takes a slot in each, until it leaves a group's window
    least_tokens: int = 0  # that every sequence holds blocks for, as in `OwnCacheInfo`
    # For recurrent layers: a state for each sequence, some for drafts, and the saved ones.
    state_slots: int = 0
    saved_states: int = 0
    state_bytes: int = 0  # of each
    most_drafts: int = 0  # of one sequence in a step; 0: there is no drafter

    @property
    def cache_tokens(self) -> int:
        return self.cache_blocks // self.cache_groups * self.block_size


@dataclass(frozen=True)
class BackendInfo:
    name: str
    instruction_set: str
    device: str
    precision: str  # of the weights
    ranks: int = 1  # of tensor parallelism; `device` is the first's
    placement: str | None = None  # which experts are in host memory
    held_bytes: int = 0  # of a GPU's memory, by each rank


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    source: str  # the folder or hub id, as it was given
    digest: bytes


@dataclass(frozen=True)
class EngineDescription:
    """What the core tells its client once it has loaded."""

    info: ModelInfo
    limits: Limits
    backend: BackendInfo
    warnings: tuple[str, ...]
    drafter: str | None = None  # its name
    lora_slots: int = 0  # 0: LoRA is off
    adapters: tuple[AdapterInfo, ...] = ()  # those loaded at the start
    rank_pids: tuple[int, ...] = ()  # the processes of the ranks after the first


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a model will be once it is loaded, from its configuration and its files' headers."""

    info: ModelInfo
    limits: Limits
    device: str
    takes_images: bool
    files: tuple[str, ...]  # of its weights
    is_downloaded: bool
    weight_bytes: int
    # By device. The host's cache takes memory only as it fills.
    ready_bytes: Mapping[str, int]
    most_bytes: Mapping[str, int]
    settled: Mapping[str, Any]  # the options that hold it to that


@dataclass(frozen=True)
class MemoryPlan:
    """How the models of one server divide its memory. Sizes are by device."""

    models: Mapping[str, Forecast]  # by name
    budget: Mapping[str, int]
    shared_bytes: int  # of the host, for the gateway and the libraries, whatever is loaded

    def has_room(self, names: Iterable[str]) -> bool:
        """Says whether these models fit at once."""
        needed = Counter({HOST: self.shared_bytes})
        for name in names:
            needed.update(self.models[name].most_bytes)
        return all(size <= self.budget[device] for device, size in needed.items())


def in_gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True)
class TierStats:
    """Of a cache tier, or of KV transfer. The counts are since the start."""

    name: str  # host, disk or transfer
    used_bytes: int
    saved_blocks: int  # written to it, or sent
    restored_blocks: int
    failures: int  # restores that ended early, and tickets that were of no use


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot. From `steps` on, the counts are since the start."""

    running: int  # sequences
    waiting: int
    used_blocks: int  # held by a sequence or a session; merely cached ones count as free
    total_blocks: int
    sessions: int
    running_adapters: tuple[bytes, ...] = ()  # digests
    waiting_adapters: tuple[bytes, ...] = ()
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drafts: int  # runs of drafted tokens, one for each sequence in each step that checked any
    drafted_tokens: int
    accepted_tokens: int
    tiers: tuple[TierStats, ...] = ()
