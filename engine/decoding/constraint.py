"""The one interface between a grammar and the decoding loop."""

from collections.abc import Collection
from typing import Protocol

import numpy as np

from headrace.engine.backends.sampling import Mask


class Constraint(Protocol):
    """One sequence's place in a grammar. A method that raises fails that request alone."""

    passed_over: tuple[str, ...] = ()  # keywords of its schemas that it does not enforce

    @property
    def finished(self) -> bool:
        """Nothing but the end may follow."""

    def mask(self) -> Mask:
        """The tokens allowed next, EOS among them if it may end.

        The first call after `advance` may be slow, and comes from another thread. Later ones
        must be quick.
        """

    def advance(self, token_id: int) -> None: ...

    def fork(self) -> "Constraint": ...


class WithOwnEos(Constraint):
    """Ends with a session's EOS tokens, where the grammar was compiled for the model's `usual`."""

    def __init__(self, inner: Constraint, usual: frozenset[int], own: frozenset[int]) -> None:
        self.passed_over = inner.passed_over
        self._inner = inner
        self._usual = usual
        self._own = own

    @property
    def finished(self) -> bool:
        return self._inner.finished

    def mask(self) -> Mask:
        mask = self._inner.mask()
        usual, own = mask_of(self._usual, len(mask)), mask_of(self._own, len(mask))
        allowed = mask & ~usual | own if (mask & usual).any() else mask & ~own
        return allowed if allowed.any() else mask

    def advance(self, token_id: int) -> None:
        if token_id in self._own and self._usual:  # with `ignore_eos`
            mask, eos = self._inner.mask(), min(self._usual)
            token_id = eos if mask[eos // 32] >> eos % 32 & 1 else token_id
        self._inner.advance(token_id)

    def fork(self) -> "WithOwnEos":
        return WithOwnEos(self._inner.fork(), self._usual, self._own)


def mask_of(token_ids: Collection[int], words: int) -> Mask:
    ids, mask = np.array([*token_ids], np.uint32), np.zeros(words, np.uint32)
    np.bitwise_or.at(mask, ids // 32, np.uint32(1) << ids % 32)
    return mask
