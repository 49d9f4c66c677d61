"""Compiles a request's grammar off the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.constraint import Constraint, WithOwnEos
from headrace.engine.decoding.token_filter import TokenFilter
from headrace.engine.errors import InvalidRequestError
from headrace.engine.info import ModelInfo
from headrace.engine.params import Grammar, Reasoning, SamplingParams
from headrace.engine.scheduling.executor import FairExecutor


class ConstraintFactory:
    def __init__(self, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._threads = FairExecutor("headrace-grammars")

    def prepare(self) -> None:
        """Index the vocabulary now. That holds the GIL, so later it would stop every stream."""
        with suppress(ImportError, InvalidRequestError):  # a request with a grammar will hear why
            _ = self._compile

    async def create(
        self, params: SamplingParams, eos: frozenset[int], tenant: str
    ) -> Constraint | None:
        """Raises if the grammar is invalid."""
        constraint = await self._from_grammar(params, eos, tenant)
        if not params.bad_words and params.allowed_token_ids is None:
            return constraint
        building = self._threads.submit_for(
            tenant, lambda: TokenFilter(params, self._tokenizer, self._info.vocab_size, constraint)
        )
        return await asyncio.wrap_future(building)

    async def _from_grammar(
        self, params: SamplingParams, eos: frozenset[int], tenant: str
    ) -> Constraint | None:
        if (grammar := params.grammar) is None:
            return None
        compiling = self._threads.submit_for(
            tenant, lambda: self._compile(grammar, params.reasoning)
        )
        constraint, usual = await asyncio.wrap_future(compiling), self._info.eos_token_ids
        return constraint if eos == usual else WithOwnEos(constraint, usual, eos)

    @cached_property
    def _compile(self) -> Callable[[Grammar, Reasoning | None], Constraint]:
        # Imported here so that an engine that meets no grammar does not need llguidance.
        from headrace.engine.decoding.grammar import GrammarCompiler

        info = self._info
        return GrammarCompiler(self._tokenizer, info.vocab_size, info.eos_token_ids).compile
