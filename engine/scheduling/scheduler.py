"""Plans each step: one token for everyone who decodes, then prefill for the time that is left."""

from bisect import bisect_right
from collections.abc import Callable

from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.queues import Seating
from headrace.engine.scheduling.sequence import Chunk, Plan, Sequence

# Seconds that prefill may stretch a step to, while others are streaming. On a shared machine a
# step can take half as long again as predicted, and a stream should still wait under 0.25 s.
_LONGEST_STALL = 0.14
_SMALLEST_CHUNK = 8  # tokens; prefill advances however dear the step already is


def step_allowance(decode_seconds: float) -> float:
    """How long a step may take when its decodes alone take `decode_seconds`."""
    return max(_LONGEST_STALL, 2 * decode_seconds)


class Scheduler:
    def __init__(
        self, seating: Seating, cost: CostModel, token_budget: int, *, whole_prompts: bool = False
    ) -> None:
        self.seating = seating
        self.cost = cost
        self.token_budget = token_budget
        self._whole_prompts = whole_prompts  # an encoder's tokens all see each other

    def plan(self, draft: Callable[[list[Sequence]], None] | None = None) -> Plan:
        """The next step, which may be empty. Each of its chunks must come back to `settle`.

        `draft` may set the drafts of those sequences that are about to decode.
        """
        plan, seating = Plan(), self.seating
        if seating.must_drain and seating.steps_in_flight:
            return plan
        seating.must_drain = False
        ready = self._grow(plan)
        seating.seat_waiting()
        running = seating.tenants.running()
        decodes = [s for s in running if s.decoding and self._is_writable(s, ready)]
        prefills = seating.tenants.in_turn(s for s in running if not s.decoding)
        if draft and not prefills:
            draft([sequence for sequence in decodes if sequence.gap])
        for index, sequence in enumerate(decodes):
            self._add_decode(plan, sequence, still_to_add=len(decodes) - index)
        streaming = len(prefills) < len(running)
        allowance = step_allowance(self.cost.seconds(plan.work)) if streaming else None
        for sequence in prefills:
            if not self._add_prefill(plan, sequence, allowance):
                break
        if plan.chunks:
            seating.steps_in_flight += 1
            seating.tenants.charge((c.sequence, c.end - c.start) for c in plan.chunks)
        return plan

    def mark_computed(self, chunk: Chunk) -> None:
        sequence, context = chunk.sequence, chunk.sequence.context
        if context.computed == chunk.start:  # otherwise the step before it failed
            context.computed = min(chunk.end, len(context.tokens) - sequence.retired)

    def settle(self, plan: Plan) -> None:
        """The step has ended, well or badly."""
        self.seating.steps_in_flight -= 1
        for chunk in plan.chunks:
            sequence = chunk.sequence
            sequence.in_flight -= 1
            sequence.context.publish()
            sequence.scheduled -= sequence.context.slide()
            self.seating.release_if_done(sequence)

    def _grow(self, plan: Plan) -> set[Sequence]:
        """Give running sequences the blocks of their next step, before any newcomer gets one."""
        ready = set()
        tenants = self.seating.tenants
        for sequence in tenants.running():
            end = sequence.scheduled + self._next_tokens(sequence)
            if end == sequence.scheduled:
                continue
            if sequence.context.blocks_missing(sequence.scheduled, end):
                seated = sequence in tenants.of(sequence).running
                if not (seated and self.seating.make_room(sequence, end)):
                    continue
                if copy := sequence.context.extend(sequence.scheduled, end):
                    plan.copies.append(copy)
            ready.add(sequence)
        return ready

    def _next_tokens(self, sequence: Sequence) -> int:
        if not sequence.decoding:
            return sequence.longest_chunk
        request = sequence.request
        # A prompt that is about to fork must wait, to give each of its children a token.
        forks = request.width > 1 and not sequence.generated
        if sequence.gap or forks or not (sequence.in_flight and request.may_run_ahead):
            return sequence.gap
        return int(sequence.generated + 1 < request.max_tokens)

    def _is_writable(self, sequence: Sequence, ready: set[Sequence]) -> bool:
        start = sequence.scheduled
        if sequence in ready and sequence.gap <= 0:
            return True
        return sequence.gap == 1 and not sequence.context.blocks_missing(start, start + 1)

    def _add_decode(self, plan: Plan, sequence: Sequence, still_to_add: int) -> None:
        start, context = sequence.scheduled, sequence.context
        drafts = []
        if sequence.drafts:
            drafts = sequence.drafts[: self.token_budget - plan.work.tokens - still_to_add]
            sequence.drafts = []
            if context.blocks_missing(start, start + 1 + len(drafts)) > context.pool.free:
                drafts = []  # a guess is not worth a preemption
            context.extend(start, start + 1 + len(drafts))
        plan.work = plan.work.plus(1 + len(drafts), start, 1 + len(drafts))
        self._add(plan, Chunk(sequence, start, start + 1, final=True, drafts=drafts))

    def _add_prefill(self, plan: Plan, sequence: Sequence, allowance: float | None) -> bool:
        """Add what the step can afford of one prompt. False once the step is full."""
        request, context, start = sequence.request, sequence.context, sequence.scheduled
        if sequence.in_flight and (context.window or not sequence.gap):
            return True
        first_score = request.scored - context.dropped
        unscored = request.prompt_length - request.scored
        if unscored and first_score <= start:  # these need only the hidden states in the cache
            backlog = min(unscored, start + 1 - first_score)
            count = self._affordable(plan, backlog, allowance, lambda n: plan.work.plus(0, 0, n))
            if count:
                plan.work = plan.work.plus(0, 0, count)
                self._add(
                    plan, Chunk(sequence, start, start, False, scores=self._score(sequence, count))
                )
            return count == backlog

        wanted = self._up_to_image(plan, sequence)
        if wanted is None:
            return True
        count = self._affordable(
            plan, wanted, allowance, lambda n: plan.work.plus(n, start, n if unscored else 0)
        )
        if count < wanted and (self._whole_prompts or not count):
            return False
        if context.blocks_missing(start, start + count) > context.pool.free:
            return True  # a windowed newcomer: `_grow` makes room for it in the next plan
        context.extend(start, start + count)
        scores = self._score(sequence, min(unscored, max(0, start + count + 1 - first_score)))
        final = count == sequence.gap
        plan.work = plan.work.plus(count, start, len(scores) + final)
        self._add(plan, Chunk(sequence, start, start + count, final, scores=scores))
        return count == wanted

    def _up_to_image(self, plan: Plan, sequence: Sequence) -> int | None:
        """Tokens that can run before a tile that is not yet encoded; None if the tile is next."""
        start, wanted = sequence.scheduled, sequence.longest_chunk
        for job in sequence.request.tiles:
            if not job.slices_left or job.tile.start + job.tile.length <= start:
                continue
            if job.tile.start > start:
                return min(wanted, job.tile.start - start)
            if plan.tile is None:
                job.slices_left -= 1
                plan.tile, plan.work = job, plan.work._replace(tile_slices=1)
                self._add(plan, Chunk(sequence, start, start, final=False))
            return None
        return wanted

    def _affordable(
        self, plan: Plan, wanted: int, allowance: float | None, work: Callable[[int], Work]
    ) -> int:
        most = min(wanted, self.token_budget - plan.work.tokens)
        if allowance is None:
            return most
        count = bisect_right(
            range(1, most + 1), allowance, key=lambda n: self.cost.seconds(work(n))
        )
        first_prefill = not plan.chunks or plan.chunks[-1].sequence.decoding
        if count >= min(most, _SMALLEST_CHUNK):
            return count
        return min(most, _SMALLEST_CHUNK) if first_prefill else 0

    def _score(self, sequence: Sequence, count: int) -> range:
        first = sequence.request.scored - sequence.context.dropped
        sequence.request.scored += count
        return range(first, first + count)

    def _add(self, plan: Plan, chunk: Chunk) -> None:
        chunk.sequence.scheduled = chunk.end
        chunk.sequence.in_flight += 1
        plan.chunks.append(chunk)
