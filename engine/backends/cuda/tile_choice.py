"""Settles which tiles each shape runs on: the tuned ones, the shipped ones, or the plain one."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from headrace.engine.backends.cuda.paths import Paths, describe
from headrace.engine.backends.cuda.saved_tiles import SavedTiles
from headrace.engine.backends.cuda.tiles import ROWS, Ladder, Tile, rung
from headrace.engine.backends.cuda.tunables import Tunable

logger = logging.getLogger("headrace")

_Choice = TypeVar("_Choice")


class TiledBackend(Protocol):
    paths: Paths
    instruction_set: str
    checks_shapes: bool

    def warn(self, warning: str) -> None: ...


class TileChooser:
    """A shape is settled on first meeting it, which start-up's trial steps see to."""

    def __init__(self, backend: TiledBackend) -> None:
        self.backend = backend
        self.saved = SavedTiles()
        self.tunables: dict[str, Tunable] = {}  # those met, by the name of their saved tiles
        self._ladders: dict[tuple[object, ...], Ladder] = {}

    def tile(self, key: tuple[object, ...], make: Callable[[], Tunable], rows: int) -> Tile:
        if (ladder := self._ladders.get(key)) is None:
            own = make()
            self.tunables[own.name] = own
            choices = self.saved.matmuls.get(own.name), own.shipped, (own.plain,) * len(ROWS)
            ladder = self.first_that_agrees(f"the matmul {own.name}", *choices, own.check)
            self._ladders[key] = ladder
        return ladder[rung(rows)]

    def first_that_agrees(
        self,
        subject: str,
        saved: _Choice | None,
        shipped: _Choice,
        plain: _Choice,
        check: Callable[[_Choice], None],
    ) -> _Choice:
        """The check also compiles every tile, so that no request waits for one."""
        if self.backend.paths.kernels == "one tile":
            return plain
        if not self.backend.checks_shapes:
            return saved or shipped
        for choice, loss in (
            (saved, "its tuned tiles are not used"),
            (shipped, "it runs on one tile"),
        ):
            if choice is None:
                continue
            try:
                check(choice)
                return choice
            except Exception as error:  # also a tile that does not compile, or fit
                logger.warning("The tiles of %s failed their check", subject, exc_info=error)
                self.backend.warn(f"{subject} failed its check, so {loss} ({describe(error)})")
        return plain


def type_name(tensor: Tensor) -> str:
    """The tensor's type, as the names of saved tiles spell it."""
    return str(tensor.dtype).removeprefix("torch.")
