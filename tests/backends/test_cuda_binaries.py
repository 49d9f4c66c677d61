"""What Triton's compiler and launcher show of the CUDA backend. See cuda_offline/."""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from importlib.util import find_spec

import pytest

from headrace.engine.backends.cuda.memory import SLACK_BYTES
from headrace.engine.models.placement import WORKING_BYTES
from tests.architectures import CASES
from tests.backends.test_cuda_without_a_gpu import ROOT, run

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # of one program, by card
MATMULS = ("_matmul_kernel", "_packed_matmul_kernel", "_experts_kernel")
TILED = (*MATMULS, "_segments_kernel")
MODEL_TYPES = list(dict.fromkeys(model_type for model_type, _ in CASES.values()))
CARDS = [pytest.param(card, marks=pytest.mark.slow) for card in SHARED_KIB]


@cache
def offline(program, *arguments):
    return json.loads(run("-m", f"tests.backends.cuda_offline.{program}", *map(str, arguments)))


def named(binaries, name, **facts):
    found = [b for b in binaries if b["name"] == f"_{name}_kernel" and facts.items() <= b.items()]
    assert found
    return found


def faults_of(binaries, card):
    faults, ways = set(), defaultdict(set)
    for each in binaries:
        if each["shared"] > SHARED_KIB[card] << 10:
            faults.add(f"{each['name']} needs too much shared memory")
        if each["unfilled_parameters"]:
            faults.add(f"{each['name']} is launched with other parameters than it has")
        if each["name"] in MATMULS:  # the tiles of one weight agree only if they multiply alike
            ways[each["name"], each["kind"]].add((*each["instructions"], *each["operands"]))
    return faults | {f"{key[0]} mixes instructions" for key, own in ways.items() if len(own) > 1}


def spilling(binaries):
    return [each for each in binaries if each["name"] in TILED and each["spilled"]]


def is_tall(binary):
    return binary["name"] == "_segments_kernel" and binary["constants"]["ROWS"] == "128"


def check_binaries(binaries, card):
    sources = "".join(p.read_text() for p in (ROOT / "engine/backends/cuda").rglob("*.py"))
    unlaunched = set(re.findall(r"def (_\w+_kernel)\(", sources)) - {b["name"] for b in binaries}
    assert unlaunched == ({"_quantize_kernel"} if card < 89 else set())
    assert faults_of(binaries, card) == set()
    assert [each for each in spilling(binaries) if not is_tall(each)] == []
    for kind in ("fp8", "fp8 in blocks") if card >= 89 else ():
        assert all(each["fp8_units"] for each in named(binaries, "matmul", kind=kind))
    # Norms belong before the recurrence, and the codes of a weight come in wide loads.
    assert {each["reductions"] for each in named(binaries, "recur")} == {2}
    for each in named(binaries, "experts", kind="mxfp4"):
        assert each["narrow_loads"] <= 16
    assert {each["conversions"] for each in named(binaries, "packed_matmul", kind="awq")} == {0}


@pytest.mark.timeout(900)
def test_every_kernel_compiles_and_launches():
    check_binaries(binaries := offline("compile", 90), 90)
    # One for each tile, whatever the batch: none is left to compile under load.
    counts = Counter(each["name"] for each in binaries)
    assert [counts[f"_packed_{name}_kernel"] for name in ("matmul", "rows")] == [1, 1]
    assert [counts[f"_{name}_kernel"] for name in ("segments", "attention", "cut")] == [4, 2, 2]
    once = ("recur", "gated_norm", "scan", "grouped", "position_scale", "choose", "sparse")
    assert [counts[f"_{name}_kernel"] for name in (*once, "convolve")] == [1] * len(once) + [3]


@pytest.mark.parametrize("card", CARDS)
def test_every_shipped_tile(card):
    check_binaries(offline("compile", card, "all"), card)


@pytest.mark.slow
@pytest.mark.xfail(strict=True, reason="it parks the folded sums in memory between segments")
@pytest.mark.parametrize("card", [80, 86, 89, 120])
def test_prompt_attention_in_128_rows_does_not_spill(card):
    assert spilling(offline("compile", card, "all")) == []


@pytest.mark.slow
def test_planted_faults_of_a_binary_or_a_launch_are_noticed():
    found = offline("planted")
    own = {"name": "_matmul_kernel", "kind": None}
    sound, few, deep, large = (found[n] | own for n in ("sound", "few rows", "deep", "spilling"))
    assert (faults_of([sound], 90), spilling([sound, large])) == (set(), [large])
    assert faults_of([sound, few], 90) == {"_matmul_kernel mixes instructions"}
    assert faults_of([deep], 90) == {"_matmul_kernel needs too much shared memory"}
    assert sound["narrow_loads"] == 0 < 16 < found["strided"]["narrow_loads"]
    assert "invalid argument" in found["grid"]
    assert "missing 1 required" in found["count"]
    assert "numpy.ndarray" in found["type"]


@pytest.mark.slow
def test_no_request_waits_for_a_compile():
    late = offline("late_compiles", "planted", *CASES)
    assert "_matmul_kernel" in late.pop("planted")
    assert late == {case: [] for case in CASES}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_published_sizes_fit_offsets_grids_and_the_memory_that_start_up_measures(model_type):
    found = offline("full_sizes", "planted", *MODEL_TYPES)[model_type]
    assert found["faults"] == []
    peaks = found["peaks"]
    assert max(peaks.values()) <= peaks["trial"] + peaks["graph"] + SLACK_BYTES


@pytest.mark.slow
def test_planted_faults_of_size_are_noticed():
    found = offline("full_sizes", "planted", *MODEL_TYPES)
    assert found["planted"] == {
        "faults": ["the grid of _planted_kernel", "the offsets of _planted_kernel into rows"],
        "peaks": {"trial": 1 << 30},
    }


@pytest.mark.slow
def test_a_step_beside_experts_on_the_host_fits_what_the_placement_leaves():
    peaks = offline("full_sizes", "planted", *MODEL_TYPES)["qwen3_5_moe_text"]["peaks"]
    assert peaks["small card"] + peaks["graph"] <= WORKING_BYTES - 3 * SLACK_BYTES
