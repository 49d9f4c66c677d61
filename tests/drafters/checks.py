"""Holds a drafter to an oracle. A wrong drafter changes no answer, so its drafts are compared.

A tiny drafter is taught the target's own greedy text until it knows most of it by heart. It is then
right only if it gets exactly the inputs that it was taught with, and still wrong now and then.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from headrace.engine.params import SamplingParams
from tests.models.checks import random_ids, start

DEPTH = 3
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2)
_LONG = random_ids(37)
# The third parts from the first right after a block, and the fourth is a token past one.
PROMPTS = [_LONG, [7], _LONG[:32] + random_ids(2, seed=2), [*_LONG[:16], 9]]


@dataclass
class Drafted:
    """A target in `folder / "model"`, with its own head or a drafter in `folder / "drafter"`."""

    folder: Path
    model: torch.nn.Module  # transformers' target
    # From all known tokens and a depth to the logits of each greedy draft, [depth, V].
    oracle: Callable[[list[int], int], torch.Tensor]

    @property
    def options(self):
        drafter = self.folder / "drafter"
        return {"draft_model": str(drafter)} if drafter.exists() else {}

    def start(self, backend="cpu", model=None, **options):
        """An engine that drafts `DEPTH` tokens whenever it can."""
        options = {"num_speculative_tokens": DEPTH} | self.options | options
        return draft_always(start(model or self.folder / "model", backend, **options))


class FreeDrafts:
    """Takes the place of `StepTimes`, so that no timing can switch drafting off."""

    def estimate(self, *step):
        return 1.0

    correction = learn = estimate


def draft_always(engine):
    engine.core.speculator.times = FreeDrafts()
    return engine


@torch.no_grad()
def greedy_texts(model):
    """Each of `PROMPTS` with the model's reply, as ids [1, T], and the prompt's length."""
    texts = []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        count = GREEDY.max_tokens
        ids = model.generate(ids, do_sample=False, max_new_tokens=count, eos_token_id=None)
        texts.append((ids, len(prompt)))
    return texts


def teach(parameters, lessons, share=0.8):
    """Trains until `share` is right. Each of `lessons()` is logits [R, V] and the right tokens."""
    optimizer = torch.optim.Adam(parameters, 3e-3)
    for _ in range(300):
        logits, tokens = map(torch.cat, zip(*lessons(), strict=True))
        if (logits.argmax(-1) == tokens).float().mean() >= share:
            return
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, tokens).backward()
        optimizer.step()
    raise AssertionError("the drafter does not learn")


class Drafting(NamedTuple):
    known: list[int]  # the sequence's tokens before the step
    drafts: list[int]
    accepted: int


def record_drafts(engine):
    """Returns a list that gets a `Drafting` for each sequence in each step that drafts."""
    outputs, seen = engine.core.outputs, []
    accept = outputs._accept

    def accept_and_record(state, chunk, first_draw, output, now):
        sequence = chunk.sequence
        known, drafts = sequence.context.tokens.tolist(), output.drafts.get(sequence.row)
        accept(state, chunk, first_draw, output, now)
        if drafts:
            seen.append(Drafting(known, drafts, sequence.context.length - len(known) - 1))

    outputs._accept = accept_and_record
    return seen


def assert_drafts_match(engine, oracle, prompts=PROMPTS):
    """Batched and chunked, first cold and then from the prefix cache."""
    seen, checked = record_drafts(engine), set()
    with engine:
        for warm in (False, True):
            results = engine.generate(prompts, GREEDY)
            assert not warm or results[0].prompt.cached_tokens == 32
            assert sum(each.accepted > 0 for each in seen) > 0.6 * len(seen)
            assert any(each.accepted < len(each.drafts) for each in seen[: -len(prompts)])
            assert max(len(each.drafts) for each in seen) > 1
            for known, drafts, _ in seen:
                if (key := (*known, None, *drafts)) not in checked:
                    checked.add(key)
                    with torch.no_grad():
                        expected = oracle(known, len(drafts)).argmax(-1).tolist()
                    assert drafts == expected, f"after {len(known)} tokens"
            seen.clear()


def assert_same_answers(drafted, backend="cpu", **options):
    """Greedy and sampled, with forks and penalties, against an engine that does not draft."""
    sampled = replace(GREEDY, temperature=0.4, seed=1, n=2, top_k=5)
    every = [GREEDY, sampled, replace(sampled, presence_penalty=0.3, prompt_logprobs=1)]

    def answers(engine):
        results = (result for params in every for result in engine.generate(PROMPTS, params))
        return [(result.prompt.logprobs, result.outputs) for result in results]

    with start(drafted.folder / "model", backend, speculative="none", **options) as plain:
        expected = answers(plain)
        assert not plain.stats().drafted_tokens
    with drafted.start(backend, **options) as engine:
        assert answers(engine) == expected
        assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
