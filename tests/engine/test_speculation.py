"""When guessing is worth it. That it changes no answer is tested in test_same_answer.py."""

from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.cache.context import Context
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.scheduling.sequence import Chunk, Request, Sequence
from tests.engine.ledger import Ledger


def setting(folder, count):
    """Ten tokens of arithmetic take as long as reading the weights."""
    info = Ledger(folder).info
    cost = CostModel(info, 0)
    cost._weights, cost._rates = 0.01, [0.001, 0, 0, 0, 0]
    sequences = []
    for order in range(count):
        context = Context(BlockPool(1, 16), info, "")
        context.append_prompt([*range(10, 30), 10, 11])
        request = Request(Caller(), order, 22, 100, 22, may_speculate=True)
        sequences.append(Sequence(request, context, scheduled=21, generated=1))
    return Speculator(cost, 7, None), sequences


def test_a_lone_sequence_guesses_what_followed_last_time(tiny_llama):
    speculator, (sequence,) = setting(tiny_llama, 1)
    speculator.draft([sequence])
    assert sequence.drafts[:3] == [12, 13, 14]


def test_a_batch_bound_by_arithmetic_does_not_guess(tiny_llama):
    speculator, sequences = setting(tiny_llama, 32)
    speculator.draft(sequences)
    assert not any(sequence.drafts for sequence in sequences)


def test_guessing_follows_acceptance(tiny_llama):
    def depth_after(accepts):
        speculator, (sequence,) = setting(tiny_llama, 1)
        for _ in range(30):
            sequence.drafts = []
            speculator.draft([sequence])
            chunk = Chunk(sequence, 21, 22, True, sequence.drafts)
            speculator.learn(chunk, len(chunk.drafts) * accepts)
        return len(sequence.drafts)

    assert depth_after(accepts=False) <= 1
    assert depth_after(accepts=True) == 7
