"""Closes a think block once it has used its budget of tokens."""

from collections.abc import Sequence

from headrace.engine.backends.sampling import Mask
from headrace.engine.decoding.constraint import mask_of
from headrace.engine.params import Reasoning


class ThinkingBudget:
    """Counts a thought's tokens, and then dictates its end marker one token at a time.

    It depends only on the tokens so far, so load and speculation cannot move the cut. Its state is
    immutable values, so a shallow copy is a fork.
    """

    def __init__(self, reasoning: Reasoning, end_token_ids: Sequence[int], vocab_size: int) -> None:
        assert reasoning.budget is not None
        self._reasoning = reasoning
        self._end_token_ids = end_token_ids
        self._words = (vocab_size + 31) // 32
        self._left = reasoning.budget
        self._thinking = reasoning.opened
        self._over = False  # the thought has ended, or the reply began without one
        self._text = ""  # the latest, which may hold the beginning of a marker
        self._written = 0  # how many of `end_token_ids` the thought now ends with

    @property
    def spent(self) -> bool:
        """Whether the next token is dictated."""
        return self._thinking and self._left <= 0

    def narrow(self, mask: Mask | None) -> Mask | None:
        """Returns the tokens that may come next, given those that a grammar allows."""
        if not self.spent:
            return mask
        dictated = mask_of([self._end_token_ids[self._written]], self._words)
        # In the middle of a character, a grammar allows only the rest of it.
        return dictated if mask is None or (mask & dictated).any() else mask

    def advance(self, token_id: int, text: str) -> None:
        if self._over:
            return
        start, end = self._reasoning.start, self._reasoning.end
        if not self._thinking:
            self._text = (self._text + text).lstrip()
            self._thinking = self._text.startswith(start)
            self._over = not (self._thinking or start.startswith(self._text))
            return
        self._left -= 1
        self._text = self._text[-len(end) :] + text
        if token_id == self._end_token_ids[self._written]:
            self._written += 1
        else:
            self._written = int(token_id == self._end_token_ids[0])
        if end in self._text or self._written == len(self._end_token_ids):
            self._thinking, self._over = False, True
