"""Turns checked prompts and parameters into running work, if admission agrees."""

import asyncio
import itertools
import math
import time
from dataclasses import dataclass, replace

from headrace.engine.cache.context import Context
from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.core.adapters import AdapterRegistry
from headrace.engine.core.loop import EngineLoop
from headrace.engine.core.messages import Accepted, Submit
from headrace.engine.core.request_state import GenerationState, RequestState
from headrace.engine.decoding.beams import Beams
from headrace.engine.decoding.choices import BestOf, Choices
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.constraint_factory import ConstraintFactory
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.decoding.sampling import Endings, resolve_sampling
from headrace.engine.decoding.stops import StopMatcher
from headrace.engine.decoding.thinking_budget import ThinkingBudget
from headrace.engine.info import ModelInfo
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.params import Reasoning, SamplingParams
from headrace.engine.scheduling.images import RequestImages
from headrace.engine.scheduling.sequence import Request, Sequence
from headrace.engine.scheduling.waits import time_left


@dataclass(frozen=True)
class PromptInput:
    context: Context
    new_tokens: int  # those at the end of `context` that this call brought
    max_tokens: int
    embeds: bool = False
    images: RequestImages | None = None
    adapter: Adapter | None = None


class InputProcessor:
    def __init__(
        self, info: ModelInfo, tokenizer: Tokenizer, loop: EngineLoop, adapters: AdapterRegistry
    ) -> None:
        self.adapters = adapters
        self.constraints = ConstraintFactory(tokenizer, info)
        self._info = info
        self._tokenizer = tokenizer
        self._loop = loop
        self._queues = loop.scheduler.queues
        self._orders = itertools.count()

    async def submit(self, command: Submit) -> None:
        params, caller, eos = command.params, command.caller, self._info.eos_token_ids
        adapter = self.adapters.find(params.adapter)
        constraint = await self.constraints.create(params, eos, caller.tenant)
        prompts = [
            self._prompt_input(prompt, max_tokens, command, adapter)
            for prompt, max_tokens in zip(command.prompts, command.max_tokens, strict=True)
        ]
        self.start(command.id, prompts, params, caller, eos, constraint)

    def is_open(self, generation_id: int | None) -> bool:
        return generation_id in self._loop.outputs.generations

    def start(
        self,
        generation_id: int,
        prompts: list[PromptInput],
        params: SamplingParams,
        caller: Caller,
        eos: frozenset[int],
        constraint: Constraint | None,
        *,
        may_expire: bool = True,
    ) -> None:
        """Admits and queues all of a generation's prompts, or refuses them all.

        It never waits, so a cancellation cannot orphan work.
        """
        loop, constrained = self._loop, constraint is not None
        loop.check_usable()
        sequences = [self._sequence(prompt, params, caller, constrained) for prompt in prompts]
        limit = loop.admission.wait_limit(caller) if self._queues.tenants else math.inf
        predicted_wait = loop.admission.check(caller, sequences)

        generation, endings = GenerationState(generation_id, caller, params.n), Endings(params, eos)
        sampling = resolve_sampling(params, self._info, endings, constrained=constrained)
        kind = Beams if params.use_beam_search else BestOf if params.width > params.n else Choices
        states = []
        for index, (prompt, sequence) in enumerate(zip(prompts, sequences, strict=True)):
            state = RequestState(sequence.request, generation, index, prompt.new_tokens)
            if params.prompt_logprobs is not None:
                state.top_prompt_logprobs = params.prompt_logprobs
                state.prompt_logprobs = [None] if prompt.new_tokens == prompt.context.length else []
            if prompt.max_tokens:
                root = self._hypothesis(prompt, params, endings, constraint)
                state.search = kind(root, sampling, self._queues, loop.outputs.emitter(state))
            states.append(state)

        loop.outputs.add(generation, states)
        for sequence in sequences:
            self._queues.add(sequence)
        passed_over = constraint.passed_over if constraint else ()
        accepted = Accepted(generation_id, time.monotonic(), predicted_wait, passed_over)
        loop.outputs.update.events.append(accepted)
        if may_expire and limit < math.inf and not caller.background:
            left = time_left(caller, limit)
            timers = asyncio.get_running_loop()
            generation.expiry = timers.call_later(left, self._expire, generation, limit)
        loop.wake()
        loop.outputs.flush()

    def _prompt_input(
        self, prompt: Prompt, max_tokens: int, command: Submit, adapter: Adapter | None
    ) -> PromptInput:
        tenant, salt = command.caller.tenant, command.params.cache_salt
        digest = adapter.digest if adapter else b""
        context = self._queues.cache.new_context(tenant, prompt.images, salt=salt, adapter=digest)
        context.append_prompt(prompt.token_ids)
        images, vision = None, self._info.vision
        if prompt.images and vision:
            # A key must not learn, from how soon it is answered, what another has sent.
            own = [replace(i, digest=context.hashes.scoped(i.digest)) for i in prompt.images]
            images = RequestImages(own, vision, self._queues.encoder_cache)
        return PromptInput(context, context.length, max_tokens, command.embeds, images, adapter)

    def _sequence(
        self, prompt: PromptInput, params: SamplingParams, caller: Caller, constrained: bool
    ) -> Sequence:
        context, plain = prompt.context, not (params.use_beam_search or constrained)
        if context.owner and (self._queues.cache.states or self._info.own_cache):
            plain = False  # running ahead would take the state past the turn's last token
        first_new = max(1, context.length - prompt.new_tokens)
        request = Request(
            caller,
            next(self._orders),
            context.length,
            prompt.max_tokens,
            scored=context.length if params.prompt_logprobs is None else first_new,
            width=params.width if prompt.max_tokens else 1,
            embeds=prompt.embeds,
            adapter=prompt.adapter,
            images=prompt.images,
            may_stop_early=not params.ignore_eos,
            lockstep=params.use_beam_search,
            # Running ahead would draw a token before the budget could dictate it.
            plain=plain and not (params.reasoning and params.reasoning.budget is not None),
            may_speculate=plain and context.owner is None,
        )
        slots = min(request.width, self._queues.batch_slots.total)
        return Sequence(request, context, 0, slots, context.computed)

    def _hypothesis(
        self,
        prompt: PromptInput,
        params: SamplingParams,
        endings: Endings,
        constraint: Constraint | None,
    ) -> Hypothesis:
        return Hypothesis(
            params,
            endings,
            prompt.max_tokens,
            Detokenizer(self._tokenizer, params, prompt.context.tokens),
            StopMatcher(params) if params.stop_strings else None,
            constraint and constraint.fork(),
            self._thinking_budget(params.reasoning),
        )

    def _thinking_budget(self, reasoning: Reasoning | None) -> ThinkingBudget | None:
        if reasoning is None or reasoning.budget is None:
            return None
        end = self._tokenizer.encode(reasoning.end, add_special_tokens=False)
        return ThinkingBudget(reasoning, end, self._info.vocab_size)

    def _expire(self, generation: GenerationState, limit: float) -> None:
        if not generation.begun:
            cause = f"the request waited {limit:g} s without being started"
            refusal = self._loop.admission.refusal(generation.caller, "wait_expired", cause)
            self._loop.outputs.stop(generation, refusal)
            self._loop.outputs.flush()
