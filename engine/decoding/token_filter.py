"""`allowed_token_ids` and `bad_words`, as a constraint that may stand over a grammar's."""

import copy
from dataclasses import dataclass, field

import numpy as np

from headrace.engine.backends.sampling import Mask
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.constraint import Constraint, mask_of
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import SamplingParams


@dataclass
class _Node:
    """In a trie of the bad words' tokens."""

    children: dict[int, "_Node"] = field(default_factory=dict)
    banned: set[int] = field(default_factory=set)  # each would complete a word from here


class TokenFilter(Constraint):
    """As in vLLM, a bad word is its usual tokens, with or without a space before it."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        vocab_size: int,
        inner: Constraint | None,
    ) -> None:
        self.passed_over = inner.passed_over if inner else ()
        self._inner = inner
        self._root = _Node()
        for word in params.bad_words:
            for spelling in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
                self._add(tokenizer.encode(spelling, add_special_tokens=False, param="bad_words"))
        words, allowed = (vocab_size + 31) // 32, params.allowed_token_ids
        self._always = mask_of(range(vocab_size) if allowed is None else allowed, words)
        self._always &= ~mask_of([i for i in self._root.banned if i < vocab_size], words)
        self._vocab_size = vocab_size
        self._begun: list[_Node] = []  # the words that the output may be in the middle of
        self._mask: Mask | None = None
        given = {
            "allowed_token_ids": allowed,
            "bad_words": params.bad_words or None,
            "the grammar": inner,
        }
        self._fields = [name for name, value in given.items() if value is not None]
        self.mask()  # refuses a request that cannot even begin, before it is accepted

    @property
    def finished(self) -> bool:
        return self._inner is not None and self._inner.finished

    def mask(self) -> Mask:
        if self._mask is None:
            banned = [i for node in self._begun for i in node.banned if i < self._vocab_size]
            mask = self._always & ~mask_of(banned, len(self._always))
            mask = np.bitwise_and(mask, self._inner.mask()) if self._inner else mask
            if not mask.any():
                names = " and ".join(self._fields)
                raise InvalidRequestError(f"every token is ruled out by {names}", self._fields[0])
            self._mask = mask
        return self._mask

    def advance(self, token_id: int) -> None:
        nodes = (node.children.get(token_id) for node in (self._root, *self._begun))
        self._begun, self._mask = [node for node in nodes if node], None
        if self._inner:
            self._inner.advance(token_id)

    def fork(self) -> "TokenFilter":
        child = copy.copy(self)
        child._inner = self._inner and self._inner.fork()
        return child

    def _add(self, token_ids: list[int]) -> None:
        node = self._root
        for token_id in token_ids[:-1]:
            node = node.children.setdefault(token_id, _Node())
        node.banned.update(token_ids[-1:])
