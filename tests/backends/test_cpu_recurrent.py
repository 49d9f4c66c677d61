"""The native gated delta rule, selective scan and convolution, on every instruction set."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from headrace.engine.backends.delta_check import random_delta
from headrace.engine.backends.layers import Convolution, GatedDelta, SelectiveScan
from tests.backends.cpu_cases import assert_close, backends, every_isa, random
from tests.delta import SLOTS, STEPS, run_steps, state_batch


class Case(NamedTuple):
    layer: GatedDelta | SelectiveScan | Convolution
    width: int

    def __call__(self, ops, x, states, batch):
        if isinstance(self.layer, GatedDelta):
            return ops.gated_delta(x, self.layer, states, batch)
        if isinstance(self.layer, Convolution):
            return ops.convolve(x, self.layer, states, batch)
        steps = ops.columns(x, 0, self.layer.heads)
        inputs = ops.columns(x, self.layer.heads, self.width)
        return ops.selective_scan(inputs, steps, self.layer, states, batch)


def delta(*sizes):
    layer = random_delta(torch.device("cpu"), *sizes)
    return Case(layer, layer.inputs)


def scan(heads, head_dim, groups, state_dim, *limits):
    rate, bias, skip = random(3, heads)
    layer = SelectiveScan(heads, head_dim, groups, state_dim, rate.exp() / 4, bias, skip, *limits)
    return Case(layer, heads + layer.inputs)


def convolution(taps, channels, plain=False):
    bias = None if plain else random(channels)
    return Case(Convolution(random(taps, channels), bias, silu=not plain), channels)


def cases(*each):
    names = [f"{make.__name__}{sizes}" for make, *sizes in each]
    return pytest.mark.parametrize("case", each, ids=names, indirect=True)


@pytest.fixture
def case(request):
    make, *sizes = request.param
    return make(*sizes)


DELTA_SIZES = [(1, 1, 1, 1), (2, 6, 7, 21), (1, 2, 128, 128), (3, 3, 16, 83)]
OTHERS = [
    (scan, 1, 1, 1, 1),
    (scan, 6, 21, 2, 7, (0.3, 0.9)),
    (scan, 4, 64, 2, 128),
    (scan, 3, 83, 3, 16),
    (convolution, 2, 1),
    (convolution, 3, 77, True),
    (convolution, 4, 1101),
    (convolution, 9, 16),
]
one_of_each = cases((delta, 1, 2, 4, 4), (scan, 2, 4, 1, 4), (convolution, 4, 9))


@every_isa
@pytest.mark.parametrize("sizes", DELTA_SIZES, ids=str)
def test_the_delta_rule_matches_the_reference(isa, sizes):
    ops, reference = backends(isa, "float32")
    result = run_steps(ops, sizes)
    assert_close(result, run_steps(reference, sizes), ops, 1e-4)
    assert torch.equal(result, run_steps(ops, sizes, compiled=True))


@every_isa
@cases(*OTHERS)
def test_sequences_that_start_go_on_and_resume_match_the_reference(isa, case):
    batches = [state_batch(*step) for step in STEPS]
    inputs = [random(len(batch.token_ids), case.width) for batch in batches]
    results = []
    for ops in backends(isa, "float32"):
        states = torch.full((SLOTS, case.layer.state_size + 4), torch.nan)
        stack = ops.compile(lambda ops, x, batch, own=states[:, 3:-1]: case(ops, x, own, batch))
        steps = zip(inputs, batches, strict=True)
        results.append(torch.cat([stack(x, ops.stage(batch)) for x, batch in steps]))
        assert states[:, [0, 1, 2, -1]].isnan().all() and states[SLOTS - 1].isnan().all()
    torch.testing.assert_close(*results, rtol=0, atol=2e-5 * results[1].abs().max())


@every_isa
@cases(*OTHERS, *((delta, *sizes) for sizes in DELTA_SIZES))
def test_chunks_threads_and_neighbours_change_no_bit(isa, case):
    x, states = random(30, case.width), torch.full((8, case.layer.state_size), torch.nan)
    ops, _ = backends(isa, "float32", threads=1)
    whole = case(ops, x, states, ops.stage(state_batch([(0, 0, 30)])))
    (ops, _), first = backends(isa, "float32", threads=3), 0
    for slot, chunk in enumerate(x.split([1, 1, 2, 3, 22, 1]), start=1):
        # Behind a sequence of NaN, and from the copy that the chunk before has saved.
        batch = state_batch([(0, 0, 2), (slot, first, len(chunk))], {len(chunk) + 1: slot + 1})
        rows = torch.cat([torch.full((2, case.width), torch.nan), chunk])
        result = case(ops, rows, states, ops.stage(batch))
        assert torch.equal(result[2:], whole[first : first + len(chunk)])
        first += len(chunk)


@one_of_each
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"slot": 2}, "no such state"),
        ({"slot": -1}, "no such state"),
        ({"save": 2}, "no such state"),
        ({"state_size": -1}, "too small"),
        ({"every": 2}, "contiguous"),
        ({"width": -1}, "wrong width|does not fit"),
        ({"rows": 1}, "does not match"),
    ],
    ids=str,
)
def test_nothing_outside_the_states_is_touched(case, fault, message):
    (ops, _), every = backends("portable", "float32"), fault.get("every", 1)
    states = torch.zeros(2, every * case.layer.state_size + fault.get("state_size", 0))
    batch = ops.stage(state_batch([(fault.get("slot", 0), 0, 2)], {0: fault.get("save", 1)}))
    x = random(2 + fault.get("rows", 0), case.width + fault.get("width", 0))
    with pytest.raises(ValueError, match=message):
        case(ops, x, states[:, ::every], batch)


def test_layers_that_do_not_fit_themselves_are_refused():
    (ops, _), good = backends("portable", "float32"), scan(4, 2, 2, 3)
    batch = ops.stage(state_batch([(0, 0, 1)]))
    for layer, message in [
        (replace(good.layer, groups=0), "from 1 to 4096"),
        (replace(good.layer, groups=3, state_dim=2), "multiple of the groups"),
        (replace(good.layer, skip=random(3)), "wrong size"),
        (Convolution(random(1, good.width)), "2 to 16 taps"),
        (Convolution(random(17, good.width)), "2 to 16 taps"),
        (Convolution(random(2, good.width), random(3)), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            Case(layer, good.width)(ops, random(1, good.width), torch.zeros(1, 999), batch)
