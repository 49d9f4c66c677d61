"""Grammars compiled by llguidance into constraints on the next token."""

import functools
import re
from collections.abc import Mapping
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.grammar_lark import LarkWriter
from headrace.engine.decoding.grammar_tags import write_grammar
from headrace.engine.decoding.grammar_trial import try_grammar
from headrace.engine.errors import GenerationError, InvalidRequestError
from headrace.engine.models.tokenizer import Tokenizer
from headrace.engine.params import Grammar, Reasoning

MAX_GRAMMAR_CHARACTERS = 200_000
_HARMLESS_CHARACTERS = 6000  # too few to overflow a stack or to take seconds
_MOST_DICTATED_BYTES = 32_768  # llguidance tokenizes all that are left again at every step
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)
_LONGEST_CAUSE = 400


class GrammarCompiler:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: frozenset[int]) -> None:
        backend = tokenizer.backend
        known = max(backend.get_vocab().values()) + 1
        try:
            self._vocabulary = LLTokenizer(
                backend.to_str(), n_vocab=max(vocab_size, known), eos_token=sorted(eos) or None
            )
        except ValueError as error:
            raise InvalidRequestError(
                f"this model's tokenizer does not support structured output: {error}", "model"
            ) from error
        self._words = (vocab_size + 31) // 32
        self._special_ids = {
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if self._vocabulary.is_special_token(token_id)
        }
        self._spelled_starts = {
            token_id: first
            for content, token_id in self._special_ids.items()
            for first in self._vocabulary.greedy_tokenize(content)[:1]
        }
        self._start_of = functools.lru_cache(_CACHED_GRAMMARS)(self._build)

    def compile(self, grammar: Grammar, reasoning: Reasoning | None) -> Constraint:
        """A constraint at the grammar's start. With `reasoning`, a think block may come first."""
        try:
            if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARACTERS} characters")
            return self._start_of(grammar, reasoning).fork()
        except (ValueError, GenerationError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InvalidRequestError(
                f"{grammar.param} is invalid or unsupported: {cause}", grammar.param
            ) from error

    def _build(self, grammar: Grammar, reasoning: Reasoning | None) -> "_Matcher":
        writer = LarkWriter(self._special_ids)
        source = writer.finish(write_grammar(writer, grammar, reasoning))
        if len(grammar.source) > _HARMLESS_CHARACTERS:
            try_grammar(source, self._special_ids, self._vocabulary.vocab_size)
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)
        start = _Matcher(matcher, self._words, self._spelled_starts)
        start.mask()  # some faults show only now; and every request gets its first mask free
        return start


class _Matcher:
    __slots__ = ("_mask", "_matcher", "_spelled_starts", "_words", "passed_over")

    def __init__(
        self,
        matcher: LLMatcher,
        words: int,
        spelled_starts: Mapping[int, int],
        mask: NDArray[np.uint32] | None = None,
    ) -> None:
        """`spelled_starts` has, for each special token, the first token of its name as text."""
        self._spelled_starts = spelled_starts
        self._matcher = matcher
        self._words = words
        self.passed_over: tuple[str, ...] = ()
        self._mask = mask  # never written to, so forks and steps in flight can share it

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            bits = self._matcher.compute_bitmask()
            self._raise_fault()
            mask = np.frombuffer(bits, np.uint32, self._words)
            self._mask = self._check_dictated(mask) if np.count_nonzero(mask) == 1 else mask
        return self._mask

    def advance(self, token_id: int) -> None:
        self._mask = None
        self._matcher.consume_token(token_id)
        self._raise_fault()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._words, self._spelled_starts, self._mask)

    def _check_dictated(self, mask: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Where the grammar leaves no choice, llguidance allows what the tokenizer would write."""
        word = int(mask.argmax())
        if (bits := int(mask[word])).bit_count() > 1:
            return mask
        if len(self._matcher.compute_ff_bytes()) > _MOST_DICTATED_BYTES:
            raise GenerationError(
                f"the grammar dictates over {_MOST_DICTATED_BYTES} bytes in a row"
            )
        # For text such as "</s>", that is a special token, which the grammar would then refuse.
        token_id = 32 * word + bits.bit_length() - 1
        first = self._spelled_starts.get(token_id)
        if first is None or self._matcher.validate_tokens([token_id]):
            return mask
        spelled = np.zeros_like(mask)
        spelled[first // 32] = 1 << first % 32
        return spelled

    def _raise_fault(self) -> None:
        if self._matcher.is_error():
            # Without the excerpt of the generated grammar, which the user never wrote.
            cause = re.split(r"\n\s+\d+ \| |\n<non-verbose/>", self._matcher.get_error())[0]
            if cause.startswith("NoExtension"):
                cause = "the grammar allows no text here"
            raise GenerationError(" ".join(cause.split())[:_LONGEST_CAUSE])
