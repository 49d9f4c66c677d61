"""Times candidate tiles on a model's own shapes, and keeps the fastest that give the same bits."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cuda.agreement import AttentionTrial, MatmulTrial, same_bits
from headrace.engine.backends.cuda.cache import Pages
from headrace.engine.backends.cuda.capture import Step, recorder
from headrace.engine.backends.cuda.invariant import InvariantBackend
from headrace.engine.backends.cuda.kernels.matmul import TiledLinear
from headrace.engine.backends.cuda.paths import describe
from headrace.engine.backends.cuda.saved_tiles import SavedTiles, tiles_path
from headrace.engine.backends.cuda.tiles import (
    PLAIN_ATTENTION,
    ROWS,
    AttentionTiles,
    Ladder,
    Tile,
    candidate_attention,
    candidate_tiles,
    plain_tile,
)
from headrace.engine.backends.cuda.tunables import COLD_BYTES, MOST_COPIES, Tunable
from headrace.engine.backends.layers import Attention
from headrace.engine.errors import StartupError

_Tile = TypeVar("_Tile")
Report = Callable[[str], None]

_ATTENTION_WORK = {"few": (4, 4096), "many": (128, 1024), "chunk": (2048, 4096)}  # queries, context
_REPEATS = 5


def tune_backend(backend: Backend, report: Report) -> None:
    """Tune every shape that `backend` has met. Other models' shapes stay in the file."""
    if not isinstance(backend, InvariantBackend) or backend.paths.kernels != "tuned":
        raise StartupError("; ".join(["the tunable kernels do not run here", *backend.warnings]))
    path = tiles_path(backend.device)
    try:
        saved = SavedTiles.read(path)
    except ValueError as error:
        raise StartupError(f"{error}: remove it, and tune again") from error
    with torch.inference_mode():
        for name, (linear, dtype) in backend.matmul_shapes.items():
            report(f"matmul {name}")
            saved.matmuls[name] = _tune_matmul(linear, dtype, backend.instruction_set, report)
        for name, tunable in backend.tiles.tunables.items():
            report(f"matmul {name}")
            saved.matmuls[name] = _tune_ladder(tunable, report)
        for name, (attention, like) in backend.attention.shapes.items():
            report(f"attention {name}")
            saved.attention[name] = _tune_attention(attention, like, backend.dtype, report)
    try:
        saved.write(path)
    except OSError as error:
        raise StartupError(f"{path} cannot be written: {error.strerror}") from error
    report(f"saved to {path}")


def seconds(calls: Sequence[Step], device: torch.device) -> float:
    """Of one call, on average. They are replayed as a graph, so that no launch is counted."""

    def run_all() -> Tensor:
        for call in calls[1:]:
            call()
        return calls[0]()

    replay, times = recorder(device)(run_all), []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        replay().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times) / len(calls)


def _tune_matmul(
    linear: TiledLinear, dtype: torch.dtype, instruction_set: str, report: Report
) -> Ladder:
    weight, plain = linear.weight, plain_tile(linear.weight.itemsize)
    tiles = _those_that_agree(
        MatmulTrial(linear, dtype).run,
        plain,
        candidate_tiles(instruction_set, weight.itemsize),
        report,
    )
    copies = [
        weight,
        *(weight.clone() for _ in range(min(MOST_COPIES, COLD_BYTES // weight.nbytes))),
    ]
    ladder = []
    for rows in ROWS:
        # A head's logits for thousands of rows would take gigabytes, and no step asks for them.
        trial = MatmulTrial(linear, dtype, min(rows, max(ROWS[0], (1 << 28) // linear.outputs)))
        times = {
            tile: seconds([partial(trial.run, tile, copy) for copy in copies], weight.device)
            for tile in tiles
            if tile == plain or _suits(tile, rows)
        }
        ladder.append(_fastest(f"{rows} rows", times, report))
    return tuple(ladder)


def _tune_ladder(tunable: Tunable, report: Report) -> Ladder:
    tiles = _those_that_agree(tunable.trial(), tunable.plain, tunable.candidates, report)
    ladder = []
    for rows in ROWS:
        trials = tunable.timed_trials(rows)
        times = {
            tile: seconds([partial(trial, tile) for trial in trials], tunable.device)
            for tile in tiles
            if tile == tunable.plain or _suits(tile, rows)
        }
        ladder.append(_fastest(f"{rows} rows", times, report))
    return tuple(ladder)


def _suits(tile: Tile, rows: int) -> bool:
    return min(rows // 8, 128) <= tile.m <= 4 * rows


def _tune_attention(
    attention: Attention, like: Pages, dtype: torch.dtype, report: Report
) -> AttentionTiles:
    small, chosen = AttentionTrial(attention, like, dtype), []
    expected = small.run("chunk", PLAIN_ATTENTION.chunk)
    for role, work in _ATTENTION_WORK.items():
        candidates = candidate_attention(role == "chunk")
        tiles = _those_that_agree(
            partial(small.run, role), PLAIN_ATTENTION.chunk, candidates, report, expected
        )
        trial = AttentionTrial(attention, like, dtype, *work)
        times = {
            tile: seconds([partial(trial.run, role, tile)] * 8, like[0].device) for tile in tiles
        }
        chosen.append(_fastest(role, times, report))
    return AttentionTiles(*chosen)


def _those_that_agree(
    run: Callable[[_Tile], Tensor],
    plain: _Tile,
    candidates: list[_Tile],
    report: Report,
    expected: Tensor | None = None,
) -> list[_Tile]:
    expected, kept = run(plain) if expected is None else expected, []
    for tile in dict.fromkeys([plain, *candidates]):
        try:
            if same_bits(run(tile), expected):
                kept.append(tile)
            else:
                report(f"  discarded {tile}: its bits differ")
        except Exception as error:  # most often, it needs more shared memory than there is
            report(f"  discarded {tile}: {describe(error)}")
    if not kept:
        raise StartupError("no tile gives the same bits on this card, so nothing was saved")
    return kept


def _fastest(label: str, times: dict[_Tile, float], report: Report) -> _Tile:
    best = min(times, key=times.__getitem__)
    report(f"  {label:>9}: {best} ({times[best] * 1e6:.1f} µs)")
    return best
