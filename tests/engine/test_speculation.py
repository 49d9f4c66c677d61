"""When guessing is worth it. That it changes no answer is tested in test_same_answer.py."""

import random
from itertools import takewhile
from types import SimpleNamespace

import pytest

from headrace.engine.core import trial_steps
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.inputs import Caller
from headrace.engine.models.drafters.base import Drafter
from headrace.engine.models.drafters.ngram import NgramLookup
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.cost import Work
from headrace.engine.scheduling.sequence import Chunk, Plan, Request, Sequence
from tests.engine.ledger import FixedCost, finish, ledger_engine

ROOM = 512


def setting(folder, count):
    """Ten tokens of arithmetic take as long as reading the weights."""
    cache, sequences = ledger_engine(folder)[0].core.cache, []
    for order in range(count):
        context = cache.new_context("")
        context.append_prompt([*range(10, 30), 10, 11])
        request = Request(Caller(), order, 22, 100, 22, may_speculate=True)
        sequences.append(Sequence(request, context, scheduled=21, generated=1))
    return Speculator(FixedCost(), NgramLookup(), 7), sequences


def test_a_lone_sequence_guesses_what_followed_last_time(tiny_llama):
    speculator, (sequence,) = setting(tiny_llama, 1)
    speculator.propose([sequence], ROOM)
    assert sequence.drafts[:3] == [12, 13, 14]


def test_a_batch_bound_by_arithmetic_does_not_guess(tiny_llama):
    speculator, sequences = setting(tiny_llama, 32)
    speculator.propose(sequences, ROOM)
    assert not any(sequence.drafts for sequence in sequences)


@pytest.mark.parametrize("stalled", range(4))
def test_a_step_that_stalls_at_the_start_is_not_taken_for_the_usual(
    tiny_llama, monkeypatch, stalled
):
    steps = []

    def run(_, step):
        steps.append(0.009 + 0.001 * len(step.spans[0].token_ids) + (len(steps) == stalled))

    monkeypatch.setattr(trial_steps, "_run", run)
    monkeypatch.setattr(trial_steps, "time", SimpleNamespace(perf_counter=lambda: sum(steps)))
    engine, _ = ledger_engine(tiny_llama)
    assert max(steps) > 1
    predicted = [engine.core.scheduler.cost.seconds(Work(tokens)) for tokens in (1, 32)]
    assert predicted == pytest.approx([0.010, 0.041], rel=0.05)


def test_guessing_follows_acceptance(tiny_llama):
    def depth_after(accepts):
        speculator, (sequence,) = setting(tiny_llama, 1)
        for _ in range(30):
            sequence.drafts = []
            speculator.propose([sequence], ROOM)
            speculator.learn(sequence, len(sequence.drafts), len(sequence.drafts) * accepts)
        return len(sequence.drafts)

    assert depth_after(accepts=False) <= 1
    assert depth_after(accepts=True) == 7


async def test_a_request_that_does_not_guess_still_runs_ahead_beside_one_that_does(tiny_llama):
    engine, model = ledger_engine(tiny_llama, True, cost=FixedCost(), speculative="ngram")
    usual = {"max_tokens": 40, "ignore_eos": True, "seed": 0}
    noise = SamplingParams(temperature=50, **usual)
    await finish(engine.submit([[5, 6, 7]], noise))
    assert (model.backend.pending_tokens, engine.stats().drafted_tokens) == (39, 0)

    looping = await engine.submit([[9] * 8], SamplingParams(logit_bias={9: 100}, **usual))
    await finish(engine.submit([[5, 6, 7]], noise))
    await looping.results()
    assert engine.stats().accepted_tokens > 20
    assert model.backend.pending_tokens >= 2 * 39


def depths_chosen(folder, count, seconds, rate, steps=400):
    """Runs made-up steps that take `seconds(depth)`, with a drafter that claims to be free."""
    _, sequences = setting(folder, count)
    speculator, chance, depths = Speculator(FixedCost(token=0), Drafter(), 7), random.Random(0), []
    for _ in range(steps):
        speculator.propose(sequences, ROOM)
        plan = Plan(work=Work(count, count))
        for sequence in sequences:
            drafts, sequence.drafts = sequence.drafts, []
            plan.chunks.append(Chunk(sequence, 21, 22, True, drafts))
            if drafts:
                right = takewhile(lambda _: chance.random() < rate, drafts)
                speculator.learn(sequence, len(drafts), len(list(right)))
        depths.append(max(len(chunk.drafts) for chunk in plan.chunks))
        speculator.time_step(plan, seconds(depths[-1]))
    return depths


@pytest.mark.parametrize(
    ("count", "rate", "seconds"),
    [
        (1, 0.8, lambda depth: 1 + 0.15 * depth),
        (1, 0.0, lambda depth: 1 + 0.15 * depth),  # a useless drafter
        (16, 0.8, lambda depth: 1 + 1.1 * depth),  # as if each draft read experts of its own
        (1, 0.9, lambda depth: 2 + 0.05 * depth if depth else 1),  # only deep drafts pay
    ],
)
def test_measured_times_lead_to_nearly_the_best_depth(tiny_llama, count, rate, seconds):
    def tokens(depth):
        return sum(rate**power for power in range(depth + 1))

    depths = depths_chosen(tiny_llama, count, seconds, rate)
    best = max(tokens(depth) / seconds(depth) for depth in range(8))
    assert sum(map(tokens, depths)) / sum(map(seconds, depths)) > 0.9 * best


def test_the_slow_plain_step_that_follows_drafts_is_not_taken_for_the_usual(tiny_llama):
    speculator, (sequence,) = setting(tiny_llama, 1)
    work = Work(1, 1)
    usual = speculator.times.estimate(1, work, 0)
    for drafts, seconds in ([7], 2 * usual), ([], 2 * usual), ([], usual):
        speculator.time_step(
            Plan(chunks=[Chunk(sequence, 21, 22, True, drafts)], work=work), seconds
        )
    assert speculator.times.correction(1, 0) == 1
