"""Turns checked prompts and parameters into running work, if admission agrees."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.engine.cache.context import Context
from headrace.engine.core.loop import EngineLoop
from headrace.engine.core.output_processor import Core
from headrace.engine.core.request_state import Job
from headrace.engine.core.startup import Assembly
from headrace.engine.decoding.beams import Beams
from headrace.engine.decoding.choices import BestOf, Choices
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.decoding.sampling import Rules
from headrace.engine.decoding.search import Search
from headrace.engine.decoding.stops import StopMatcher
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Caller
from headrace.engine.outputs import PromptReport
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.sequence import Request, Sequence, TileJob

if TYPE_CHECKING:
    from headrace.engine.decoding.grammar import GrammarCompiler


@dataclass(frozen=True)
class Entry:
    """One prompt to run. `token_ids` are those at the end of `context` that this call brought."""

    context: Context
    token_ids: list[int]
    max_tokens: int
    embeds: bool = False
    hand_back: Callable[[], None] | None = None  # for a session


class Intake:
    def __init__(self, parts: Assembly, core: Core, loop: EngineLoop) -> None:
        self._info = parts.info
        self._tokenizer = parts.tokenizer
        self._core = core
        self._loop = loop
        self._orders = itertools.count()
        self._compilers: dict[frozenset[int], GrammarCompiler] = {}

    async def constraint(self, params: SamplingParams, eos: frozenset[int]) -> Constraint | None:
        """Compiled off the event loop. Raises if the grammar is invalid."""
        if params.grammar is None:
            return None
        grammar = params.grammar
        return await asyncio.to_thread(
            lambda: self._compiler(eos).compile(grammar, params.reasoning)
        )

    def start(
        self,
        entries: list[Entry],
        params: SamplingParams,
        caller: Caller,
        eos: frozenset[int] = frozenset(),
        constraint: Constraint | None = None,
        *,
        may_expire: bool = True,
    ) -> Generation:
        """All are accepted or all refused. Never waits, so cancellation cannot orphan work."""
        core = self._core
        self._loop.check_usable()
        sequences = [self._sequence(entry, params, caller) for entry in entries]
        was_idle = not core.seating.tenants
        predicted_wait = core.admission.check(caller, sequences)

        reports = [PromptReport(entry.token_ids) for entry in entries]
        generation = Generation(reports, params.n, caller, core.stop)
        generation.predicted_wait = predicted_wait
        rules, work = Rules(params, self._info, eos), []
        for index, (entry, sequence) in enumerate(zip(entries, sequences, strict=True)):
            job = Job(sequence.request, generation, index, params.prompt_logprobs)
            if params.prompt_logprobs is not None:
                opens_context = len(entry.token_ids) == entry.context.length
                job.report.logprobs = [None] if opens_context else []
            if entry.max_tokens:
                job.search = self._search(job, entry, rules, constraint)
            work.append((job, sequence))
        core.add(generation, work)
        self._loop.wake()
        if may_expire and not was_idle:
            limit = core.admission.wait_limit(caller)
            timer = asyncio.get_running_loop().call_later(limit, self._expire, generation, limit)
            generation.add_done_callback(lambda _: timer.cancel())
        return generation

    def _sequence(self, entry: Entry, params: SamplingParams, caller: Caller) -> Sequence:
        context, vision = entry.context, self._info.vision
        first_new = max(1, context.length - len(entry.token_ids))
        # Its next row depends on nothing that the host must work out from the last token.
        plain = not (params.use_beam_search or params.grammar or entry.hand_back)
        speculating = self._core.speculator is not None
        request = Request(
            caller,
            next(self._orders),
            context.length,
            entry.max_tokens,
            scored=context.length if params.prompt_logprobs is None else first_new,
            width=params.width if entry.max_tokens else 1,
            embeds=entry.embeds,
            may_stop_early=not params.ignore_eos,
            lockstep=params.use_beam_search,
            may_run_ahead=plain and not speculating and not self._info.exits_early,
            may_speculate=plain and speculating,
            tiles=[TileJob(tile, vision.slices_per_tile) for tile in context.images if vision],
            hand_back=entry.hand_back,
        )
        return Sequence(request, context, slots=min(request.width, self._core.seating.slots))

    def _search(
        self, job: Job, entry: Entry, rules: Rules, constraint: Constraint | None
    ) -> Search:
        params = rules.params
        root = Hypothesis(
            rules,
            entry.max_tokens,
            Detokenizer(self._tokenizer, params, entry.context.tokens),
            StopMatcher(params),
            constraint and constraint.fork(),
        )
        kind = Beams if params.use_beam_search else BestOf if params.width > params.n else Choices
        return kind(root, self._core.seating, job.emit)

    def _expire(self, generation: Generation, limit: float) -> None:
        if generation.begun_at is None:
            cause = f"the request waited {limit:g} s without being started"
            refusal = self._core.admission.refusal(generation.caller, "wait_expired", cause)
            self._core.stop(generation, refusal)

    def _compiler(self, eos: frozenset[int]) -> "GrammarCompiler":
        # Imported here so that an engine that meets no grammar does not need llguidance.
        from headrace.engine.decoding.grammar import GrammarCompiler

        if (compiler := self._compilers.get(eos)) is None:
            compiler = GrammarCompiler(self._tokenizer, self._info.vocab_size, eos)
            usual = self._info.eos_token_ids  # sessions bring their own; keep only the latest
            self._compilers = {k: v for k, v in self._compilers.items() if k == usual}
            self._compilers[eos] = compiler
        return compiler
