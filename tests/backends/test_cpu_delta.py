"""The native gated delta rule and sigmoid gate, on every instruction set."""

import pytest
import torch

from headrace.engine.backends.delta_check import random_delta, run_delta_layer
from tests.backends.cpu_cases import assert_close, backends, every_isa, random
from tests.delta import run_steps, state_batch

SIZES = [(1, 1, 1, 1), (2, 6, 7, 21), (1, 2, 128, 128), (3, 3, 16, 83)]


@every_isa
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_the_reference(isa, sizes):
    ops, reference = backends(isa, "float32")
    result = run_steps(ops, sizes)
    assert_close(result, run_steps(reference, sizes), ops, 1e-4)
    assert torch.equal(result, run_steps(ops, sizes, compiled=True))


@every_isa
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_chunks_and_threads_change_no_bit(isa, sizes):
    whole = run_delta_layer(backends(isa, "float32", threads=1)[0], *sizes, [30])
    ops, _ = backends(isa, "float32", threads=3)
    assert torch.equal(whole, run_delta_layer(ops, *sizes, [1, 1, 2, 3, 22, 1]))


@every_isa
@pytest.mark.parametrize("gates", [37, 1])
def test_sigmoid_gate(isa, gates):
    ops, reference = backends(isa, "float32")
    x, gates = random(5, 37), 30 * random(5, gates)
    assert_close(ops.sigmoid_gate(x.clone(), gates), reference.sigmoid_gate(x, gates), ops)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"slot": 2}, "no such state"),
        ({"slot": -1}, "no such state"),
        ({"save": 2}, "no such state"),
        ({"layer": 1}, "no such layer"),
        ({"state_size": -1}, "too small"),
        ({"width": 1}, "wrong width"),
        ({"rows": 1}, "does not match"),
    ],
    ids=str,
)
def test_nothing_outside_the_states_is_touched(fault, message):
    ops, _ = backends("portable", "float32")
    delta = random_delta(ops.device, 1, 2, 4, 4)
    states = torch.zeros(2, 1, delta.state_size + fault.get("state_size", 0))
    batch = ops.stage(state_batch([(fault.get("slot", 0), 0, 2)], {0: fault.get("save", 1)}))
    x = random(2 + fault.get("rows", 0), delta.inputs + fault.get("width", 0))
    with pytest.raises(ValueError, match=message):
        ops.gated_delta(x, delta, states, fault.get("layer", 0), batch)
