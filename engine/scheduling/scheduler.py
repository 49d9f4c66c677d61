"""Plans each step: one token for everyone who decodes, then prefill for the time that is left."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, chain
from operator import add

from headrace.engine.scheduling.backfill import Backfill
from headrace.engine.scheduling.background_budget import BackgroundBudget
from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.deadlock import break_deadlock
from headrace.engine.scheduling.fairness import Tenants
from headrace.engine.scheduling.images import RequestImages
from headrace.engine.scheduling.preemption import Preemptor
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import PREFILL, WAIT, Chunk, Plan, Sequence
from headrace.engine.scheduling.starter import SequenceStarter

# Among streams, a step may take as long as the device needs for this many prompt tokens, which
# are enough to run it at full speed.
_EFFICIENT_CHUNK = Work().plus(2048, 0)
# But no more seconds than this. On a shared machine a step can take half as long again as
# predicted, and a stream should still wait under 0.25 s.
_LONGEST_STALL = 0.14
_SMALLEST_CHUNK = 8  # tokens; prefill advances however long the step already is


class Scheduler:
    def __init__(
        self,
        queues: SequenceQueues,
        cost: CostModel,
        token_budget: int,
        *,
        max_stall: float | None = None,
        whole_prompts: bool = False,
        propose_drafts: Callable[[list[Sequence], int], None] | None = None,
        draft_reach: int = 0,
    ) -> None:
        self.queues = queues
        self.cost = cost
        self.crowded = False  # other models want the device, so steps are as short as among streams
        self._cache = queues.cache
        self._token_budget = token_budget
        self._max_stall = max_stall
        self._whole_prompts = whole_prompts  # an encoder's tokens all see each other
        self._propose_drafts = propose_drafts
        self._draft_reach = draft_reach  # see `Drafter.reach`
        self._background_budget = BackgroundBudget(cost)
        backfill = Backfill(queues)
        self.preemptor = Preemptor(queues, backfill)
        self._starter = SequenceStarter(queues, self.preemptor, backfill)

    def step_allowance(self, decode_seconds: float) -> float:
        """Returns how long a step may take when its decodes alone take `decode_seconds`."""
        stall = self._max_stall or min(_LONGEST_STALL, self.cost.seconds(_EFFICIENT_CHUNK))
        return max(stall, 2 * decode_seconds)

    def plan(self) -> Plan:
        """Plans the next step. A plan that is not empty must be passed to `finish_step` later."""
        plan, queues = Plan(), self.queues
        if self.preemptor.must_drain and queues.steps_in_flight:
            return plan
        self.preemptor.must_drain = False
        self._grow_running(queues.tenants)
        self._starter.start_waiting(queues.tenants)
        allowance = self._add_all(plan, queues.tenants)
        if queues.background:
            self._add_background(plan, allowance)
        if plan:
            queues.steps_in_flight += 1
            queues.version += 1
            queues.tenants.charge(plan)
            queues.background.charge(plan)
        return plan

    def finish_step(self, plan: Plan) -> None:
        """Publishes and frees the blocks of a step that has ended, whether or not it failed."""
        self.queues.steps_in_flight -= 1
        self.queues.version += 1
        if states := self._cache.states:
            for save in chain.from_iterable(plan.state_saves.values()):
                states.finish_save(save)
        for sequence in plan.decodes:
            sequence.in_flight -= 1
            context = sequence.context
            if sequence.retired or not context.computed % context.block_size:
                self._publish_and_free(sequence)
        for chunk in plan.chunks:
            chunk.sequence.in_flight -= 1
            if chunk.drafts:
                chunk.sequence.checking_drafts = False
            self._publish_and_free(chunk.sequence)

    def break_deadlock(self) -> Sequence | None:
        """Makes room when no step can be planned. Returns the sequence that still cannot run."""
        return break_deadlock(self.queues, self.preemptor, self._starter)

    def _publish_and_free(self, sequence: Sequence) -> None:
        request, context = sequence.request, sequence.context
        # A token is scored from the hidden state of the one before.
        scores_from = request.scored - 1 if request.unscored else context.computed
        self._cache.publish_and_trim(context, min(context.computed, scores_from))
        if sequence.retired and not sequence.in_flight:
            if self._cache.own_cache and sequence.scheduled != context.computed:
                self._cache.release(context)  # it cannot step back, so a session computes it anew
            self._cache.finish(context)

    def _add_all(self, plan: Plan, tenants: Tenants) -> float:
        """Adds these tenants' running sequences, and returns the time limit among streams."""
        running = tenants.running()
        decodes, prefills = _by_phase(running)
        if self._propose_drafts and not prefills:
            self._propose_drafts(decodes, self._room_for_drafts(plan, len(decodes)))
        self._add_decodes(plan, decodes)
        allowance = self.step_allowance(self.cost.seconds(plan.work))
        if prefills:
            hurried = self.crowded or len(prefills) < len(running)
            self._add_prefills(
                plan, tenants.in_fair_order(prefills), allowance if hurried else None
            )
        return allowance

    def _add_background(self, plan: Plan, allowance: float) -> None:
        """Adds background work after the live work.

        It has the whole engine only when no live request has come for a while.
        """
        queues, budget = self.queues, self._background_budget
        shared = budget.is_shared(live=bool(queues.tenants) or self.crowded)
        if queues.tenants and (not plan or any(t.waiting for t in queues.tenants.values())):
            return
        self._grow_running(queues.background)
        self._starter.start_waiting(queues.background, keep_reserve=shared)
        if not shared:
            self._add_all(plan, queues.background)
        elif not plan:
            self._fill(plan, budget.limit_alone())
        else:
            live = self.cost.seconds(plan.work)
            limit = budget.limit_beside(live, allowance)
            if live < limit:
                self._fill(plan, limit)
            budget.spend(plan.work, limit)

    def _fill(self, plan: Plan, limit: float) -> None:
        """Add background work until the step takes `limit` seconds, and in any case a little."""
        background = self.queues.background
        decodes, prefills = _by_phase(background.in_fair_order(background.running()))
        keys = [0, *accumulate(len(sequence.context.tokens) for sequence in decodes)]

        def seconds(count: int) -> float:
            added = Work(count, count, keys[count], keys[count])
            return self.cost.seconds(Work(*map(add, plan.work, added)))

        room = self._token_budget - plan.work.tokens
        count = min(room, 1 + bisect_right(range(2, len(decodes) + 1), limit, key=seconds))
        self._add_decodes(plan, decodes[:count])
        if not prefills or count < len(decodes) or (plan and self.cost.seconds(plan.work) >= limit):
            return
        self._add_prefills(plan, prefills, limit)

    def _grow_running(self, tenants: Tenants) -> None:
        """Give running sequences the blocks of their next step, before any newcomer gets one."""
        for sequence in tenants.running():
            context = sequence.context
            if context.writable > context.length or (phase := sequence.phase()) is WAIT:
                continue
            end = sequence.scheduled + (sequence.longest_chunk if phase is PREFILL else 1)
            if self.queues.is_running(sequence):  # an earlier one may have preempted it
                self.preemptor.grow(sequence, end)

    def _add_decodes(self, plan: Plan, sequences: list[Sequence]) -> None:
        special, keys, before = [], 0, len(plan.decodes)
        for sequence in sequences:
            context, position = sequence.context, sequence.scheduled
            if sequence.drafts or not sequence.request.plain:
                special.append(sequence)
            elif position < context.writable or self._cache.extend(context, position, position + 1):
                sequence.scheduled = position + 1
                sequence.in_flight += 1
                plan.decodes.append(sequence)
                plan.positions.append(position)
                keys += len(context.tokens)
        if self._cache.states:
            for sequence in plan.decodes[before:]:
                self._advance_state(plan, sequence, sequence.scheduled - 1)
        count = len(plan.decodes) - before
        plan.work = Work(*map(add, plan.work, Work(count, count, keys, keys)))
        for index, sequence in enumerate(special):
            del sequence.drafts[self._room_for_drafts(plan, len(special) - index) :]
            self._add_special_decode(plan, sequence)

    def _room_for_drafts(self, plan: Plan, still_to_add: int) -> int:
        room, states = self._token_budget - plan.work.tokens - still_to_add, self._cache.states
        return max(0, min(room, states.room_for_drafts()) if states else room)

    def _add_special_decode(self, plan: Plan, sequence: Sequence) -> None:
        start, context = sequence.scheduled, sequence.context
        drafts, sequence.drafts = sequence.drafts, []
        if sequence.awaits_mask:
            return
        if not sequence.gap:
            return  # it will guess once its token is known, which is worth a step's wait
        end = start + 1 + max(len(drafts), self._draft_reach)
        if drafts and not self._cache.extend(context, start, end):
            drafts = []  # a guess is not worth a preemption
        if self._cache.extend(context, start, start + 1):
            sequence.checking_drafts = bool(drafts)
            plan.work = plan.work.plus(1 + len(drafts), context.keys_before(start), 1 + len(drafts))
            self._add(plan, Chunk(sequence, start, start + 1, final=True, drafts=drafts))

    def _add_prefills(self, plan: Plan, sequences: list[Sequence], allowance: float | None) -> None:
        decodes = len(plan.chunks)
        for sequence in sequences:
            least = _SMALLEST_CHUNK if len(plan.chunks) == decodes else 0
            if not self._add_prefill(plan, sequence, allowance, least):
                break
        if self._whole_prompts and len(plan.chunks) == decodes:  # the first is over the allowance
            self._add_prefill(plan, sequences[0], None, 0)

    def _add_prefill(
        self, plan: Plan, sequence: Sequence, allowance: float | None, least: int
    ) -> bool:
        """Adds what the step can afford of one prompt. Returns False once the step is full."""
        request, context, start = sequence.request, sequence.context, sequence.scheduled
        wanted, unscored = sequence.longest_chunk, request.unscored
        if sequence.awaits_mask or (sequence.in_flight and wanted <= 0):
            return True
        if unscored and request.scored <= start:
            return self._add_cached_scores(plan, sequence, allowance, least)
        if wanted and (images := request.images):
            wanted = min(wanted, images.ready_until(start) - start)
            if not wanted:
                self._add_encoding(plan, sequence, images, allowance)
                return True

        before = context.keys_before(start)
        count = self._affordable(
            plan, wanted, allowance, least, lambda n: plan.work.plus(n, before, n * bool(unscored))
        )
        passes = self._affordable_passes(plan, allowance) if start else None
        count = min(count, passes or count)
        if count and request.images:  # only the step's first prompt may overrun its time
            room = min(wanted, self._token_budget - plan.work.tokens) if least else count
            if not (count := request.images.chunk_end(start, start + count, start + room) - start):
                return False
        if count < wanted and (self._whole_prompts or not count):
            return False
        if not self._cache.extend(context, start, start + count):
            return True  # it takes its blocks chunk by chunk, and the next plan makes room
        scores = _claim_scores(sequence, min(unscored, max(0, start + count + 1 - request.scored)))
        final = count == sequence.gap
        plan.work = plan.work.plus(count, before, len(scores) + final)
        self._add(plan, Chunk(sequence, start, start + count, final, scores=scores))
        return count == wanted and not passes

    def _add_encoding(
        self, plan: Plan, sequence: Sequence, images: RequestImages, allowance: float | None
    ) -> None:
        """Adds the slices of an image that the step has time for, and one if it has no others.

        The step is kept short even with no streams in it, for the sake of the next to arrive.
        """
        cost, start = self.cost, sequence.scheduled
        spare = (allowance or self.step_allowance(0)) - cost.seconds(plan.work)
        flop, done = cost.added_seconds(Work(encoder_flops=1)), plan.work.encoder_flops
        if task := images.encode_next(start, spare / flop, least=int(not done)):
            plan.work = plan.work._replace(encoder_flops=done + task.flops)
            tokens = task.flops * flop / cost.added_seconds(Work(1))
            self._add(plan, Chunk(sequence, start, start, False, task=task, task_tokens=tokens))

    def _affordable_passes(self, plan: Plan, allowance: float | None) -> int | None:
        """Counts the tokens that fit the step, if the model resumes a prompt a token at a time."""
        own = self._cache.own_cache
        if allowance is None or own is None or own.resumes_in_chunks:
            return None
        return max(1, int((allowance - self.cost.seconds(plan.work)) / self.cost.seconds(Work(1))))

    def _add_cached_scores(
        self, plan: Plan, sequence: Sequence, allowance: float | None, least: int
    ) -> bool:
        """Score tokens that need only the hidden states in the cache."""
        request, start = sequence.request, sequence.scheduled
        backlog = min(request.unscored, start + 1 - request.scored)
        count = self._affordable(plan, backlog, allowance, least, lambda n: plan.work.plus(0, 0, n))
        if count:
            plan.work = plan.work.plus(0, 0, count)
            scores = _claim_scores(sequence, count)
            self._add(plan, Chunk(sequence, start, start, final=False, scores=scores))
        return count == backlog

    def _affordable(
        self,
        plan: Plan,
        wanted: int,
        allowance: float | None,
        least: int,
        work: Callable[[int], Work],
    ) -> int:
        most = min(wanted, self._token_budget - plan.work.tokens)
        if allowance is None or self.cost.seconds(work(most)) <= allowance:
            return most
        count = bisect_right(range(1, most), allowance, key=lambda n: self.cost.seconds(work(n)))
        return count if count >= _SMALLEST_CHUNK else min(most, least)

    def _add(self, plan: Plan, chunk: Chunk) -> None:
        chunk.sequence.scheduled = chunk.end
        chunk.sequence.in_flight += 1
        plan.chunks.append(chunk)
        self._advance_state(plan, chunk.sequence, chunk.start, len(chunk.drafts))

    def _advance_state(self, plan: Plan, sequence: Sequence, start: int, drafts: int = 0) -> None:
        states = self._cache.states
        if states and (
            saves := states.advance(sequence.context, start, sequence.scheduled, drafts)
        ):
            plan.state_saves[sequence] = saves


def _by_phase(running: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """Splits running sequences into those that can decode and those that can prefill."""
    decodes, prefills = [], []
    for sequence in running:
        phase = sequence.phase()
        if phase is PREFILL:
            prefills.append(sequence)
        elif phase is not WAIT:
            decodes.append(sequence)
    return decodes, prefills


def _claim_scores(sequence: Sequence, count: int) -> range:
    first = sequence.request.scored
    sequence.request.scored += count
    return range(first, first + count)
