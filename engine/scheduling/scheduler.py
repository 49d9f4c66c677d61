"""Plans each step: one token for everyone who decodes, then prefill for the time that is left."""

from bisect import bisect_right
from collections.abc import Callable

from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import PREFILL, WAIT, Chunk, Plan, Sequence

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
        propose_drafts: Callable[[list[Sequence]], None] | None = None,
    ) -> None:
        self.queues = queues
        self.cost = cost
        self._cache = queues.cache
        self._token_budget = token_budget
        self._max_stall = max_stall
        self._whole_prompts = whole_prompts  # an encoder's tokens all see each other
        self._propose_drafts = propose_drafts

    def step_allowance(self, decode_seconds: float) -> float:
        """How long a step may take when its decodes alone take `decode_seconds`."""
        stall = self._max_stall or min(_LONGEST_STALL, self.cost.seconds(_EFFICIENT_CHUNK))
        return max(stall, 2 * decode_seconds)

    def plan(self) -> Plan:
        """The next step, which may be empty. If it is not, it must come back to `settle`."""
        plan, queues = Plan(), self.queues
        if queues.must_drain and queues.steps_in_flight:
            return plan
        queues.must_drain = False
        self._grow_running()
        queues.start_waiting()

        running, decodes, prefills = queues.tenants.running(), [], []
        for sequence in running:
            phase = sequence.phase()
            if phase is PREFILL:
                prefills.append(sequence)
            elif phase is not WAIT:
                decodes.append(sequence)
        if self._propose_drafts and not prefills:
            self._propose_drafts(decodes)
        self._add_decodes(plan, decodes)
        if prefills:
            self._add_prefills(plan, prefills, streaming=len(prefills) < len(running))
        if plan:
            queues.steps_in_flight += 1
            queues.version += 1
            queues.tenants.charge(plan)
        return plan

    def settle(self, plan: Plan) -> None:
        """The step has ended, well or badly."""
        self.queues.steps_in_flight -= 1
        self.queues.version += 1
        for sequence in plan.decodes:
            sequence.in_flight -= 1
            context = sequence.context
            if sequence.retired or not context.computed % context.block_size:
                self._settle_blocks(sequence)
        for chunk in plan.chunks:
            chunk.sequence.in_flight -= 1
            if chunk.drafts:
                chunk.sequence.checking_drafts = False
            self._settle_blocks(chunk.sequence)

    def _settle_blocks(self, sequence: Sequence) -> None:
        request, context = sequence.request, sequence.context
        # A token is scored from the hidden state of the one before.
        scores_from = request.scored - 1 if request.unscored else context.computed
        self._cache.settle(context, min(context.computed, scores_from))
        if sequence.retired and not sequence.in_flight:
            self._cache.finish(context)

    def _grow_running(self) -> None:
        """Give running sequences the blocks of their next step, before any newcomer gets one."""
        for sequence in self.queues.tenants.running():
            context = sequence.context
            if context.writable > context.length or (phase := sequence.phase()) is WAIT:
                continue
            end = sequence.scheduled + (sequence.longest_chunk if phase is PREFILL else 1)
            if self.queues.is_running(sequence):  # an earlier one may have preempted it
                self.queues.grow(sequence, end)

    def _add_decodes(self, plan: Plan, sequences: list[Sequence]) -> None:
        special, keys = [], 0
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
        plan.work = Work(len(plan.decodes), len(plan.decodes), keys, keys)
        for index, sequence in enumerate(special):
            self._add_special_decode(plan, sequence, still_to_add=len(special) - index)

    def _add_special_decode(self, plan: Plan, sequence: Sequence, still_to_add: int) -> None:
        start, context = sequence.scheduled, sequence.context
        drafts = sequence.drafts[: self._token_budget - plan.work.tokens - still_to_add]
        sequence.drafts = []
        if not sequence.gap:
            return  # it will guess once its token is known, which is worth a step's wait
        if drafts and not self._cache.extend(context, start, start + 1 + len(drafts)):
            drafts = []  # a guess is not worth a preemption
        if self._cache.extend(context, start, start + 1):
            sequence.checking_drafts = bool(drafts)
            plan.work = plan.work.plus(1 + len(drafts), context.keys_before(start), 1 + len(drafts))
            self._add(plan, Chunk(sequence, start, start + 1, final=True, drafts=drafts))

    def _add_prefills(self, plan: Plan, sequences: list[Sequence], *, streaming: bool) -> None:
        allowance = self.step_allowance(self.cost.seconds(plan.work)) if streaming else None
        decodes = len(plan.chunks)
        for sequence in self.queues.tenants.in_turn(sequences):
            least = _SMALLEST_CHUNK if len(plan.chunks) == decodes else 0
            if not self._add_prefill(plan, sequence, allowance, least):
                break

    def _add_prefill(
        self, plan: Plan, sequence: Sequence, allowance: float | None, least: int
    ) -> bool:
        """Add what the step can afford of one prompt. False once the step is full."""
        request, context, start = sequence.request, sequence.context, sequence.scheduled
        wanted, unscored = sequence.longest_chunk, request.unscored
        if sequence.in_flight and wanted <= 0:
            return True
        if unscored and request.scored <= start:
            return self._add_cached_scores(plan, sequence, allowance, least)
        if wanted and sequence.prerequisite:
            wanted = min(wanted, sequence.prerequisite.ready_until(start) - start)
            if not wanted:
                if found := sequence.prerequisite.next_task(start, plan.work):
                    task, plan.work = found
                    self._add(plan, Chunk(sequence, start, start, final=False, task=task))
                return True

        before = context.keys_before(start)
        count = self._affordable(
            plan, wanted, allowance, least, lambda n: plan.work.plus(n, before, n * bool(unscored))
        )
        if count < wanted and (self._whole_prompts or not count):
            return False
        if not self._cache.extend(context, start, start + count):
            return True  # it takes its blocks chunk by chunk, and the next plan makes room
        scores = _claim_scores(sequence, min(unscored, max(0, start + count + 1 - request.scored)))
        final = count == sequence.gap
        plan.work = plan.work.plus(count, before, len(scores) + final)
        self._add(plan, Chunk(sequence, start, start + count, final, scores=scores))
        return count == wanted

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


def _claim_scores(sequence: Sequence, count: int) -> range:
    first = sequence.request.scored
    sequence.request.scored += count
    return range(first, first + count)
