"""Export and import of cache blocks: a block is each rank's part, one after another."""

import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

from headrace.engine.core.ranks.processes import RankProcesses
from headrace.engine.worker.block_io import BlockIO, Bytes


class GatheredBlocks:
    """Rank 0's `BlockIO`. `progress` tells how many calls of `advance` it has finished."""

    def __init__(self, own: BlockIO, ranks: RankProcesses, progress: Callable[[], int]) -> None:
        self._own, self._ranks, self._progress = own, ranks, progress
        self.block_bytes = own.block_bytes * (1 + len(ranks.side))
        self.state_pieces = own.state_pieces

    def export_block(self, block: int, out: Bytes) -> None:
        first, *others = out.reshape(-1, self._own.block_bytes)
        self._own.export_block(block, first)
        for part, reply in zip(others, self._ask(block, [None] * len(others)), strict=True):
            part[:] = np.frombuffer(reply, np.uint8)

    def import_block(self, block: int, data: Bytes) -> None:
        first, *others = data.reshape(-1, self._own.block_bytes)
        self._own.import_block(block, first)
        self._ask(block, list(others))

    def _ask(self, block: int, parts: list[Bytes | None]) -> list[bytes]:
        ranks = self._ranks
        with ranks.side_lock, ranks.timing("a copy of a cache block"):
            try:
                for side, part in zip(ranks.side, parts, strict=True):
                    side.send((self._progress(), block, part))
                return [side.recv_bytes() for side in ranks.side]
            except EOFError as error:
                raise ConnectionError("a rank has ended") from error


class BlockServer:
    """Answers for another rank, beside its steps."""

    def __init__(self) -> None:
        self._progress = 0
        self._advanced = threading.Condition()

    def note_advance(self) -> None:
        with self._advanced:
            self._progress += 1
            self._advanced.notify()

    def serve(self, side: Connection, block_io: Callable[[], BlockIO]) -> None:
        io = None
        while True:
            progress, block, part = side.recv()
            with self._advanced:  # this rank may still be writing what rank 0 has committed
                while self._progress < progress:
                    self._advanced.wait()
            io = io or block_io()
            if part is None:
                io.export_block(block, part := np.empty(io.block_bytes, np.uint8))
                side.send_bytes(part.data)
            else:
                io.import_block(block, part)
                side.send_bytes(b"")
