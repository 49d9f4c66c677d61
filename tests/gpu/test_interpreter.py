"""Faults that the plain interpreter would hide, planted to show that the mended one does not."""

import pytest
import torch

from headrace.engine.backends.cuda.capture import on_host, recorder
from tests.gpu.support import CPU, INTERPRETED

pytestmark = pytest.mark.gpu

if INTERPRETED:
    import triton
    import triton.language as tl

    @triton.jit
    def _count_on_from_the_neighbour(cells):
        tl.store(cells + tl.program_id(0) + 1, tl.load(cells + tl.program_id(0)) + 1)

    @triton.jit
    def _add(cells, number):
        tl.store(cells, tl.load(cells) + number)

    def test_programs_run_in_no_order():
        _count_on_from_the_neighbour[16,](cells := torch.zeros(17))
        assert cells[-1] < 16

    def test_scratch_memory_holds_nan():
        _add[1,](scratch := torch.zeros(1).new_empty(1), 1)
        assert scratch.isnan().all()

    def test_a_replay_has_the_values_of_its_capture_and_the_hosts_turns_in_order():
        state, cells, seen = {"number": 1}, torch.zeros(1), []

        def step():
            _add[1,](cells, state["number"])
            on_host(lambda: seen.append(cells.item()))
            return cells * state["number"]

        replay = recorder(CPU)(step)
        replay()
        state["number"] = 100
        assert [replay().item(), replay().item()] == [2, 3]
        assert seen == [1, 2, 3]

    def test_a_graph_cannot_wait_for_the_device():
        with pytest.raises(RuntimeError, match="waits for the device"):
            recorder(CPU)(lambda: torch.ones(1) * torch.ones(1).item())()
