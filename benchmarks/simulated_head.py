"""The server of benchmarks/simulated_gpu.py, for a model that has an MTP head.

Each token is followed by the next in its cycle. The head guesses 80% of one cycle, and none of the
other. Its host code is the real one, and the device is charged for one layer and a 4-bit head.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.simulated_device import SimulatedModel, SimulatedSampler
from benchmarks.simulated_gpu import STEP_SECONDS, TOKEN_SECONDS, VOCABULARY, made_up_tokenizer
from headrace.app import flags
from headrace.app.process.launch import launch
from headrace.engine.backends.cuda.sampler_tables import RowGroup
from headrace.engine.backends.operations import CompiledStack, StagedBatch
from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.cache.specs import PagedKV
from headrace.engine.models.base import LayerCache
from headrace.engine.models.drafters.mtp import MtpHead
from headrace.engine.options import EngineOptions

# A token's activation is its place among these, which bfloat16 holds exactly.
GUESSED, UNGUESSED = range(1024, 1024 + 125), range(1024 + 125, 1024 + 250)
_DRAFT_SHARE, _STORE_SHARE = 0.08, 0.01  # of a step of the model with as many tokens


def _successors(step: int) -> Tensor:
    cycle = (torch.arange(len(GUESSED)) + step) % len(GUESSED)
    return torch.cat([cycle, cycle + len(GUESSED)])


def _places(batch: StagedBatch) -> Tensor:
    return ((batch.token_ids - GUESSED.start) % (2 * len(GUESSED))).long()


class _CycleSampler(SimulatedSampler):
    def launch(
        self, logits: Tensor, group: RowGroup, previous: Tensor | None, table: Tensor
    ) -> None:
        (first, alternatives), sources = group.header.tolist(), group.records[:, 0].numpy()
        rows = table.view(-1).numpy()[first * (columns := SamplerOutput.TOP + 3 * alternatives) :]
        places = logits[:, 0].float().numpy()[np.maximum(sources, 0)]
        rows[SamplerOutput.TOKEN :: columns][: len(sources)] = GUESSED.start + places


class _CycleModel(SimulatedModel):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self.backend.use_sampler(_CycleSampler)
        self._next = _successors(1).float()

    def embed(self, batch: StagedBatch) -> Tensor:
        return self._next[_places(batch), None]


class _SimulatedHead(MtpHead):
    def __init__(self, options: EngineOptions, target: _CycleModel, file: None) -> None:
        self._backend, self._share = target.backend, _DRAFT_SHARE
        self._hidden = self.state_width = 1
        self.cache_specs = [PagedKV(8, 128)]
        right = random.Random(0).sample(range(len(GUESSED)), len(GUESSED) * 4 // 5)
        self._guesses = _successors(2).float()
        self._guesses[right] = _successors(1)[right].float()

    def bind(self, caches: Sequence[LayerCache]) -> None:
        stacks = [self._backend.compile(lambda ops, x, batch: x) for _ in range(2)]
        self._predict = partial(self._charged, stacks[0], _DRAFT_SHARE)
        self._store = partial(self._charged, stacks[1], _STORE_SHARE)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.expand(-1, VOCABULARY)

    def _embed(self, batch: StagedBatch) -> Tensor:
        return self._guesses[_places(batch), None]

    def _charged(self, stack: CompiledStack, share: float, x: Tensor, batch: StagedBatch) -> Tensor:
        self._backend.seconds += share * (STEP_SECONDS + TOKEN_SECONDS * len(x))
        return stack(x, batch)


def load_with_head(options: EngineOptions) -> _CycleModel:
    mock.patch("headrace.engine.models.drafters.select._load_head", _SimulatedHead).start()
    return _CycleModel(options)


cli = typer.Typer(add_completion=False, rich_markup_mode=None)


@cli.command(cls=flags.SettingsCommand)
def serve(ctx: typer.Context) -> None:
    """Serve cycles of tokens from a simulated GPU."""
    with made_up_tokenizer() as folder:
        launch(replace(ctx.obj, model=folder, served_model_name="simulated"), load_with_head)


if __name__ == "__main__":
    # By its real name, so that the engine's process can import `load_with_head`.
    from benchmarks import simulated_head

    simulated_head.cli()
