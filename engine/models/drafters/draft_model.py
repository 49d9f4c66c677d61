"""A smaller model with the target's vocabulary, which drafts by decoding."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.drafters.base import BeforeTarget, DeviceDrafter, Run


class DraftModel(DeviceDrafter):
    """Sees every token that the target does, so shared and cached blocks are valid for both."""

    def __init__(self, model: Model, target: Model, name: str) -> None:
        self.name, self.folder, self.warnings = name, model.info.folder, model.info.warnings
        self._model = model
        self._share = model.info.token_parameters / target.info.token_parameters
        self._is_recurrent = any(isinstance(spec, RecurrentState) for spec in model.cache_specs)
        self._unfed: dict[int, tuple[int, int]] = {}  # by row: its last guess's position and id
        self.cache_specs = [  # it may lag one token behind, and so looks one further back
            s if isinstance(s, RecurrentState) else replace(s, window=s.window and s.window + 1)
            for s in model.cache_specs
        ]

    def relative_cost(self, depth: int) -> float:
        return depth * self._share

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._model.bind(caches)
        self._unfed.clear()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    def draft(self, step: BeforeTarget) -> None:
        model, runs = self._model, [self._with_unfed_guess(run) for run in step.known()]
        while runs:
            staged = step.stage(batch := step.pack(runs))
            hidden = model.forward(model.embed(staged), staged)
            last = (batch.starts[1:] - 1)[[run.drafts > 0 for run in runs]]
            if not (guessing := [run for run in runs if run.drafts]):
                return
            places, runs = [(run.row, run.end) for run in guessing], []
            tokens = step.draw(hidden[model.backend.upload(last)], places)
            for run, token in zip(guessing, tokens, strict=True):
                # The last guess can wait for the next step, unless only the device knows it, or a
                # recurrent state must pass it while it can still be undone.
                if run.drafts > 1 or token < 0 or self._is_recurrent:
                    runs.append(Run(run.row, run.end, [token], run.drafts - 1))
                else:
                    self._unfed[run.row] = run.end, token

    def forget(self, row: int) -> None:
        self._unfed.pop(row, None)

    def _with_unfed_guess(self, run: Run) -> Run:
        position, token = self._unfed.pop(run.row, (run.start, 0))
        was_accepted = position + 1 == run.start
        return Run(run.row, position, [token, *run.token_ids], run.drafts) if was_accepted else run
