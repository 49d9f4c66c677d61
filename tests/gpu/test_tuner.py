"""The tuner, with made-up times and faults, and the file that it leaves."""

import shutil
from pathlib import Path

import pytest
import torch

from headrace.engine.backends.cuda.tiles import AttentionTile, Tile
from headrace.engine.core.tuning import tune
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions
from tests.backends.quantized_cases import random_weight
from tests.experts import random_experts
from tests.gpu.support import DEVICE, HALF, randn, tuned
from tests.gpu.test_experts import mixture
from tests.gpu.test_startup import CUDA, skip_checks, start, wrap

pytestmark = pytest.mark.gpu

FIXTURE = Path(__file__).with_name("saved_tiles_v1.json")
WRONG, BROKEN, GOOD = Tile(16, 64, 32, 4, 2), Tile(17, 16, 16, 4, 2), Tile(32, 32, 32, 4, 2)


@pytest.fixture
def path(monkeypatch, tmp_path):
    path = tmp_path / "folder" / "tiles.json"
    for module in ("saved_tiles", "tuner"):
        monkeypatch.setattr(f"{CUDA}.{module}.tiles_path", lambda device: path)
    skip_checks(monkeypatch, "sampler", "kernels", "graphs")
    return path


@pytest.fixture
def smaller_is_faster(monkeypatch):
    def seconds(calls, device):
        return next(arg[0] for arg in calls[0].args if isinstance(arg, Tile | AttentionTile))

    monkeypatch.setattr(f"{CUDA}.tuner.seconds", seconds)
    monkeypatch.setattr(f"{CUDA}.tuner.candidate_tiles", lambda *_: [WRONG, BROKEN, GOOD])


def test_the_fastest_tile_with_the_right_bits_is_saved_and_used(
    monkeypatch, path, smaller_is_faster
):
    from headrace.engine.backends.cuda.tuner import tune_backend

    used, lines = [], []

    def multiply(original, *given):
        used.append(given[3])
        return original(*given) * (1.01 if given[3] == WRONG else 1)

    for module in ("invariant", "agreement"):
        wrap(monkeypatch, module, "fixed_order_linear", multiply)
    path.parent.mkdir()
    shutil.copy(FIXTURE, path)
    ops, x = tuned(), randn(1, 32).to(DEVICE)
    before = ops.linear(x, ops.pack(randn(40, 32)))
    tune_backend(ops, lines.append)
    assert f"  discarded {WRONG}: its bits differ" in lines
    assert any(line.startswith(f"  discarded {BROKEN}") for line in lines)

    later = start()
    assert torch.equal(later.linear(x, later.pack(randn(40, 32))), before)
    assert (used[-1], later.warnings) == (GOOD, ())
    # What was tuned for another model is still there.
    assert later.tiles.saved.matmuls["24x32 bfloat16"][0] == Tile(16, 64, 256, 4, 5, True, True)
    assert later.tiles.saved.attention["32/8x128 bfloat16"].chunk == AttentionTile(128, 8, 5)


@pytest.mark.slow
def test_packed_weights_and_experts_are_tuned(monkeypatch, path, smaller_is_faster):
    from headrace.engine.backends.cuda.tuner import tune_backend

    def run(ops):
        experts = random_experts(32, 32, 2, 1)
        inner = ops.linear(randn(1, 32).to(DEVICE), ops.pack(random_weight("Q4_K", 32, 32)))
        return mixture(ops, *experts, inner)

    monkeypatch.setattr(f"{CUDA}.tiles.candidate_packed", lambda: [BROKEN, GOOD])
    before = run(ops := tuned())
    tune_backend(ops, print)
    later = start()
    assert (torch.equal(run(later), before), later.warnings) == (True, ())
    for name in ("32x32 int4/32", f"2 experts 32x32 {str(HALF).removeprefix('torch.')}"):
        assert later.tiles.saved.matmuls[name][0] == GOOD
        assert later.tiles.saved.matmuls[name] in later.tiles._ladders.values()


@pytest.mark.parametrize(
    "text",
    ["", "[]", FIXTURE.read_text()[:99], FIXTURE.read_text().replace('n": 1', 'n": 2')],
    ids=["empty", "a list", "cut short", "a later version"],
)
def test_an_unusable_file_is_named_and_left_alone(path, text):
    from headrace.engine.backends.cuda.tuner import tune_backend

    path.parent.mkdir()
    path.write_text(text)
    backend = start()
    assert f"{path} cannot be read" in backend.warnings[0]
    with pytest.raises(StartupError, match="remove it"):
        tune_backend(backend, print)
    assert path.read_text() == text


def test_the_clock_runs_every_call():
    from headrace.engine.backends.cuda.tuner import seconds

    counts = torch.zeros(2, device=DEVICE)
    assert seconds([lambda: counts[0].add_(1), lambda: counts[1].add_(1)], DEVICE) > 0
    assert counts[0] == counts[1] >= 5


@pytest.mark.slow
def test_a_models_own_shapes_are_tuned(monkeypatch, path, smaller_is_faster, tiny_model):
    work = dict.fromkeys(["few", "many", "chunk"], (17, 32))
    monkeypatch.setattr(f"{CUDA}.tuner._ATTENTION_WORK", work)
    monkeypatch.setattr(f"{CUDA}.tuner.candidate_attention", lambda chunk: [])
    tune(EngineOptions(model=tiny_model), print, lambda options: tuned(enforce_eager=True))
    saved = start().tiles.saved
    shapes = {name.split()[0] for name in [*saved.matmuls, *saved.attention]}
    assert shapes == {"96x64", "64x64", "224x64", "64x112", "259x64", "4/1x16"}


def test_only_the_cuda_backend_is_tuned():
    options = EngineOptions(device="cpu", backend="reference", threads=torch.get_num_threads())
    with pytest.raises(StartupError, match="this is the reference backend"):
        tune(options, print)
