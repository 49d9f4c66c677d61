"""Grammars compiled by llguidance into constraints on the next token."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.grammar_lark import LarkWriter
from headrace.engine.decoding.grammar_tags import write_grammar
from headrace.engine.decoding.grammar_trial import try_grammar
from headrace.engine.decoding.schemas.fitting import Fitted, fit, may_fail_late
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, Reasoning

MAX_GRAMMAR_CHARACTERS = 200_000
_HARMLESS_CHARACTERS = 6000  # too few to overflow a stack or to take seconds
_MOST_DICTATED_BYTES = 32_768  # llguidance tokenizes all that are left again at every step
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)
# A schema is never ambiguous, so it can be allowed wide objects and patterns with length limits.
_SCHEMA_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=500_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
_LONGEST_CAUSE = 400
_REHEARSED_TOKENS = 6
_NOT_JSON = ("regex", "choice", "grammar")
_JSON_NESTING = re.compile(r'"(?:\\.|[^"\\])*+"?|[][{}]')


class GrammarError(InvalidRequestError):
    """The request's own fault even in mid-reply, so that clients do not send it again."""

    def __init__(self, cause: str, param: str) -> None:
        super().__init__(f"{param} is invalid or unsupported: {cause}", param)
        self.cause = cause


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
            start = self._start_of(replace(grammar, prefill=""), reasoning).fork()
            start.param = grammar.param
            if grammar.prefill and not (reasoning and reasoning.opened):
                return self._after_prefill(start, grammar)
            return start
        except GrammarError as error:
            raise GrammarError(error.cause, grammar.param) from error
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise GrammarError(cause, grammar.param) from error

    def _after_prefill(self, start: "_Matcher", grammar: Grammar) -> "_Matcher":
        """A prefill that does not begin an answer leads up to one, as `Here it is:` does."""
        text = grammar.prefill
        opening = None if grammar.kind in _NOT_JSON else _open_bracket(text)
        for begun in (text, text.lstrip(), "" if opening is None else text[opening:]):
            if begun and (later := start.after(self._vocabulary.greedy_tokenize(begun))):
                return later
        if opening is not None:
            raise ValueError("no answer that fits it begins with the assistant's prefill")
        return start

    def _build(self, grammar: Grammar, reasoning: Reasoning | None) -> "_Matcher":
        """Most schemas compile as they are. If not, each one is fitted on its own."""
        if not may_fail_late(grammar.source):
            writer = LarkWriter(self._special_ids)
            try:
                return self._start(
                    writer, write_grammar(writer, grammar, reasoning), grammar.source
                )
            except ValueError:
                if not writer.has_schemas:
                    raise
        writer = LarkWriter(self._special_ids, self._fit)
        return self._start(writer, write_grammar(writer, grammar, reasoning))

    def _start(self, writer: LarkWriter, rule: str, given: str | None = None) -> "_Matcher":
        source = writer.finish(rule)
        limits = _LIMITS if writer.has_rules or not writer.has_schemas else _SCHEMA_LIMITS
        if len(given or source) > _HARMLESS_CHARACTERS:
            try_grammar(source, self._special_ids, self._vocabulary.vocab_size)
        build = functools.partial(LLMatcher, self._vocabulary, source, log_level=0, limits=limits)
        start = _Matcher(build(), self._words, self._spelled_starts)
        start.passed_over = tuple(sorted(writer.passed_over))
        start.mask()  # some faults show only now; and every request gets its first mask free
        if writer.has_rules:  # only a user's own rules can make a mask take seconds
            start.recipe = _Recipe(build)
        return start

    def _fit(self, schema: dict[str, Any], strict: bool) -> Fitted:
        runs = functools.partial(self._fault, steps=_REHEARSED_TOKENS)
        return fit(schema, strict=strict, compiles=self._fault, runs=runs)

    def _fault(self, schema: dict[str, Any], steps: int = 0) -> ValueError | None:
        """Why the schema does not compile, or fails in its first `steps` tokens."""
        writer = LarkWriter(self._special_ids)
        try:
            matcher = self._start(writer, writer.json_schema(schema))
            for _ in range(steps):
                if matcher.finished:
                    break
                # Late tokens are long words, which go on with a string instead of closing it.
                word = int(np.flatnonzero(mask := matcher.mask())[-1])
                matcher.advance(32 * word + int(mask[word]).bit_length() - 1)
        except ValueError as error:
            return ValueError(error.cause) if isinstance(error, GrammarError) else error
        return None


def _open_bracket(text: str) -> int | None:
    """Where the JSON value starts that the text ends inside of."""
    opened: list[int] = []
    for found in _JSON_NESTING.finditer(text):
        if found[0] in "{[":
            opened.append(found.start())
        elif found[0] in "}]" and opened:
            opened.pop()
    return opened[0] if opened else None


class _Recipe(NamedTuple):
    """How to build a matcher anew, in the same place in its grammar.

    Copies of a matcher share one lexer, which is locked while any of them works out a mask. To
    advance another meanwhile would stop the event loop until that is done.
    """

    build: Callable[[], LLMatcher]
    token_ids: tuple[int, ...] = ()

    def followed_by(self, *token_ids: int) -> Self:
        return self._replace(token_ids=self.token_ids + token_ids)

    def follow(self) -> LLMatcher:
        matcher = self.build()
        matcher.consume_tokens(list(self.token_ids))
        return matcher


class _Matcher:
    __slots__ = ("_mask", "_matcher", "_spelled_starts", "_words", "param", "passed_over", "recipe")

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
        self.param = "grammar"  # the request field that a fault is blamed on
        self.passed_over: tuple[str, ...] = ()
        self.recipe: _Recipe | None = None  # set while it has yet to get a lexer of its own
        self._mask = mask  # never written to, so forks and steps in flight can share it

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            if self.recipe:  # Only beams fork after this, and they advance between their masks.
                self._matcher, self.recipe = self.recipe.follow(), None
            bits = self._matcher.compute_bitmask()
            self._raise_fault()
            mask = np.frombuffer(bits, np.uint32, self._words)
            self._mask = self._check_dictated(mask) if np.count_nonzero(mask) == 1 else mask
        return self._mask

    def advance(self, token_id: int) -> None:
        self._mask = None
        self.recipe = self.recipe and self.recipe.followed_by(token_id)
        self._matcher.consume_token(token_id)
        self._raise_fault()

    def fork(self) -> Self:
        copy = type(self)(self._matcher.deep_copy(), self._words, self._spelled_starts, self._mask)
        copy.param, copy.passed_over, copy.recipe = self.param, self.passed_over, self.recipe
        return copy

    def after(self, token_ids: list[int]) -> Self | None:
        """A fork that has taken these tokens, if the grammar allows them."""
        later = self.fork()
        if later._matcher.try_consume_tokens(token_ids) < len(token_ids):
            return None
        recipe = self.recipe and self.recipe.followed_by(*token_ids)
        later._mask, later.recipe = None, recipe
        later.mask()  # here, off the event loop
        later.recipe = recipe  # for the choices that will fork from it
        return later

    def _check_dictated(self, mask: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Where the grammar leaves no choice, llguidance allows what the tokenizer would write."""
        word = int(mask.argmax())
        if (bits := int(mask[word])).bit_count() > 1:
            return mask
        if len(self._matcher.compute_ff_bytes()) > _MOST_DICTATED_BYTES:
            cause = f"the grammar dictates over {_MOST_DICTATED_BYTES} bytes in a row"
            raise GrammarError(cause, self.param)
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
            raise GrammarError(" ".join(cause.split())[:_LONGEST_CAUSE], self.param)
