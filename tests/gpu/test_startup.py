"""The start-up checks, and each fallback after a fault that is put in on purpose."""

import sys
from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.cuda import self_check, tiles
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.startup import create_backend
from headrace.engine.backends.sampling import SampleRow, SamplingBatch
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions
from tests.gpu.support import (
    DEVICE,
    HALF,
    Span,
    contents,
    make_batch,
    make_cache,
    needs_fp8,
    randn,
    tuned,
)
from tests.gpu.test_attention import make_attention, store_and_attend

pytestmark = pytest.mark.gpu

CUDA = "headrace.engine.backends.cuda"
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


def start(**options):
    return create_backend(DEVICE, HALF, EngineOptions(**options))


def wrap(monkeypatch, module, name, wrapper):
    """Calls of `name` go to `wrapper`, with the original first."""
    tuned()  # imports every module
    original = getattr(sys.modules[f"{CUDA}.{module}"], name)
    monkeypatch.setattr(f"{CUDA}.{module}.{name}", lambda *given: wrapper(original, *given))


def skip_checks(monkeypatch, *parts):
    """Those that a test does not bear on, since each takes the interpreter seconds."""
    for part in parts:
        monkeypatch.setattr(f"{CUDA}.startup._Ladder._check_{part}", lambda self, paths: None)


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({}, Paths()),
        pytest.param({"batch_invariant": False}, Paths("cublas"), marks=pytest.mark.slow),
        pytest.param(FP8, Paths(), marks=[pytest.mark.slow, needs_fp8]),
    ],
)
def test_the_start_up_check_passes(options, paths):
    backend = start(**options)
    assert (backend.name, backend.warnings) == ("cuda", ())
    assert backend.paths == paths


def test_without_triton_the_start_ends_and_blames_no_part(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{CUDA}.backend", None)
    with pytest.raises(StartupError, match=r"needs Triton .*ModuleNotFound.*--backend reference"):
        start()


def ignore_cuts(monkeypatch):
    monkeypatch.setattr(f"{CUDA}.kernels.shared_sampling.raise_floors", lambda *_, **__: None)


def test_a_wrong_sampler_gives_way_to_the_simpler_one(monkeypatch):
    skip_checks(monkeypatch, "kernels", "graphs")
    ignore_cuts(monkeypatch)
    backend = start()
    assert backend.paths == Paths(sampler="by row")
    assert "sampler failed" in backend.warnings[0]
    assert "sampled by one program" in backend.warnings[0]


def test_with_no_sampler_left_the_start_ends(monkeypatch):
    for name in ("sample_shared", "sample_by_row"):
        wrap(monkeypatch, "sampler", name, lambda *_: 1 / 0)
    with pytest.raises(StartupError, match=r"backend's sampler failed.*--backend reference"):
        start()


def change_a_bit_in_small_tiles(monkeypatch):
    def multiply(original, x, scales, linear, tile, dtype):
        out = original(x, scales, linear, tile, dtype)
        if tile.m < 64 and dtype == torch.float32:
            out.view(torch.int32).bitwise_xor_(1)
        return out

    for module in ("invariant", "agreement"):
        wrap(monkeypatch, module, "fixed_order_linear", multiply)


def break_attention(monkeypatch):
    monkeypatch.delattr(f"{CUDA}.attention.segmented_attention")


@pytest.mark.slow
def test_tiles_that_disagree_give_way_to_one(monkeypatch):
    skip_checks(monkeypatch, "sampler")
    change_a_bit_in_small_tiles(monkeypatch)
    backend = start(enforce_eager=True)
    assert backend.paths == Paths("one tile", graphs="none")
    (warning,) = backend.warnings
    assert "bits depend on its batch" in warning


@pytest.mark.parametrize(
    ("options", "flag"),
    [({}, "--no-batch-invariant"), pytest.param(FP8, "--backend reference", marks=needs_fp8)],
)
def test_the_same_answer_is_given_up_only_by_a_flag(monkeypatch, options, flag):
    skip_checks(monkeypatch, "sampler")
    break_attention(monkeypatch)
    with pytest.raises(StartupError, match=f"backend's kernels failed .*{flag}"):
        start(**options)


@pytest.mark.slow
def test_that_flag_does_get_past_the_fault(monkeypatch):
    skip_checks(monkeypatch, "sampler")
    break_attention(monkeypatch)
    assert start(batch_invariant=False, enforce_eager=True).warnings == ()


@pytest.mark.slow
@pytest.mark.parametrize(("least_tokens", "graphs"), [(32, "decode"), (1, "none")])
def test_graphs_that_replay_stale_tables_are_given_up(monkeypatch, least_tokens, graphs):
    first = {}

    def stale(original, *given):
        staged = original(*given)
        if staged.bucket and staged.bucket.tokens >= least_tokens:
            staged.packed = first.setdefault(staged.bucket, staged.packed)
        return staged

    skip_checks(monkeypatch, "sampler")
    wrap(monkeypatch, "backend", "stage_batch", stale)
    backend = start()
    assert backend.paths == Paths(graphs=graphs)
    assert "a graph's logits differ" in backend.warnings[0]


def checking(**options):
    ops = tuned(**options)
    ops.checks_shapes = True
    return ops


def test_a_weight_whose_tiles_disagree_runs_on_one(monkeypatch):
    change_a_bit_in_small_tiles(monkeypatch)
    ops, x = checking(), randn(70, 32).to(DEVICE)
    head = ops.pack(randn(24, 32))
    assert torch.equal(ops.logits(x[:1], head), ops.logits(x, head)[:1])
    (warning,) = ops.warnings
    assert "matmul 24x32" in warning
    assert "runs on one tile" in warning


def test_a_saved_tile_that_does_not_run_gives_way_to_the_shipped_ones():
    ops, name = checking(), f"24x32 {str(HALF).removeprefix('torch.')}"
    ops.tiles.saved.matmuls[name] = (tiles.Tile(17, 16, 16, 4, 2),) * len(tiles.ROWS)
    x, weight = torch.eye(32, device=DEVICE), randn(24, 32).to(HALF)
    assert torch.equal(ops.linear(x, ops.pack(weight)).cpu(), weight.T)
    (warning,) = ops.warnings
    assert "its tuned tiles are not used" in warning


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_attention_is_checked_in_the_models_shape(monkeypatch, faulty):
    def attend(original, *given):
        original(*given)
        if faulty and given[8] and given[4].tokens == 1:  # when split
            given[3].mul_(1.01)

    for module in ("attention", "agreement"):
        wrap(monkeypatch, module, "segmented_attention", attend)
    outs = []
    for ops in (checking(), tuned(paths=Paths("one tile"))):
        cache = make_cache(ops, 1, 16, 1)
        contents(cache).copy_(randn(*contents(cache).shape))
        batch = ops.stage(make_batch([Span([0] * 40, 600)]))
        qkv, attention = randn(1, 48).to(DEVICE), make_attention(DEVICE, 1, 1, 16)
        outs.append((store_and_attend(ops, qkv, attention, cache.layer(0), batch), ops.warnings))
    (checked, warnings), (plain, _) = outs
    assert torch.equal(checked, plain)
    assert ["attention 1/1x16" in warning for warning in warnings] == [True] * faulty


def test_the_sampler_is_checked_at_the_models_width(monkeypatch):
    ignore_cuts(monkeypatch)
    ops, logits = checking(), torch.linspace(1, 0, 99, device=DEVICE)[None]
    row = SampleRow(temperature=1, uniform=0.99)
    table = ops.sample(logits, SamplingBatch.of([replace(row, top_k=2)]))
    assert table[0, 0] == 1
    assert "sampled by one program" in ops.warnings[0]


def test_wrong_logits_are_noticed():
    logits = self_check.run_layer(tuned(batch_invariant=False, enforce_eager=True))
    self_check.check_against_reference(logits, HALF, EngineOptions())
    logits[3][1] *= 1.1
    with pytest.raises(self_check.MismatchError, match="step 3"):
        self_check.check_against_reference(logits, HALF, EngineOptions())


def test_what_the_card_lacks_is_refused(monkeypatch):
    with pytest.raises(StartupError, match="no int8 quantization"):
        start(quantization="int8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(StartupError, match="fp8 needs sm_89 or later, and cuda:0 is sm_86"):
        create_backend(torch.device("cuda", 0), HALF, EngineOptions(kv_cache_dtype="fp8"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(StartupError, match=r"sm_80 or later, and cuda:0 is sm_75\. --backend ref"):
        create_backend(torch.device("cuda", 0), HALF, EngineOptions())
