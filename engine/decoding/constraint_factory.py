"""Compiles a request's grammar off the event loop."""

import asyncio
from collections.abc import Callable

from headrace.engine.decoding.constraint import Constraint
from headrace.engine.info import ModelInfo
from headrace.engine.models.tokenizer import Tokenizer
from headrace.engine.params import Grammar, Reasoning, SamplingParams

_Compile = Callable[[Grammar, Reasoning | None], Constraint]


class ConstraintFactory:
    def __init__(self, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._compilers: dict[frozenset[int], _Compile] = {}  # by their EOS tokens

    async def create(self, params: SamplingParams, eos: frozenset[int]) -> Constraint | None:
        """Raises if the grammar is invalid."""
        if (grammar := params.grammar) is None:
            return None
        return await asyncio.to_thread(lambda: self._compiler(eos)(grammar, params.reasoning))

    def _compiler(self, eos: frozenset[int]) -> _Compile:
        # Imported here so that an engine that meets no grammar does not need llguidance.
        from headrace.engine.decoding.grammar import GrammarCompiler

        if (compiler := self._compilers.get(eos)) is None:
            compiler = GrammarCompiler(self._tokenizer, self._info.vocab_size, eos).compile
            usual = self._info.eos_token_ids  # sessions bring their own; keep only the latest
            self._compilers = {k: v for k, v in self._compilers.items() if k == usual}
            self._compilers[eos] = compiler
        return compiler
