"""Which backend each set of options gives, and what it says when it cannot."""

import sys
from types import SimpleNamespace

import pytest
import torch

from headrace.engine.backends.cpu.threads import default_threads
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.select import select_backend
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions


@pytest.fixture(autouse=True)
def _keep_torch_threads(monkeypatch):
    monkeypatch.delenv("HEADRACE_CPU_ISA", raising=False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def native():
    return pytest.importorskip("headrace.engine.backends.cpu._native")


def select(**options):
    return select_backend(EngineOptions(**{"device": "cpu"} | options))


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_cpu_gets_its_fastest_kernels(native, dtype, quantization):
    backend = select(dtype=dtype, quantization=quantization, threads=1)
    assert (backend.name, backend.instruction_set) == ("cpu", native.instruction_sets()[0])
    assert backend.dtype == (torch.bfloat16 if dtype == "auto" else torch.float32)
    assert backend.warnings == ()
    assert torch.get_num_threads() == 1


def test_the_variable_picks_the_instruction_set(native, monkeypatch):
    for name in native.instruction_sets():
        monkeypatch.setenv("HEADRACE_CPU_ISA", name)
        assert select().instruction_set == name
    monkeypatch.setenv("HEADRACE_CPU_ISA", "mmx")
    with pytest.raises(StartupError, match=r"HEADRACE_CPU_ISA must be one of auto, .*portable"):
        select()


def test_kernels_that_fail_their_check_are_passed_over(native, monkeypatch):
    from headrace.engine.backends.cpu.backend import CpuBackend

    fastest, *others = native.instruction_sets()
    attend = CpuBackend.attend

    def broken(self, *arguments):
        return attend(self, *arguments) * (1.1 if self.instruction_set == fastest else 1)

    monkeypatch.setattr(CpuBackend, "attend", broken)
    if others:
        backend = select()
        assert backend.instruction_set == others[0]
        assert backend.warnings == (f"the {fastest} kernels failed their self-check in attend",)
    monkeypatch.setenv("HEADRACE_CPU_ISA", fastest)
    with pytest.raises(StartupError, match="self-check"):
        select()


def test_kernels_whose_bits_depend_on_the_batch_fail_their_check(native, monkeypatch):
    from headrace.engine.backends.cpu.backend import CpuBackend

    linear = CpuBackend.linear
    monkeypatch.setattr(CpuBackend, "linear", lambda *given: linear(*given) + len(given[1]) * 1e-5)
    monkeypatch.setenv("HEADRACE_CPU_ISA", native.instruction_sets()[0])
    with pytest.raises(StartupError, match="the bits of a row alone"):
        select()


def test_without_the_extension_the_reference_runs_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "headrace.engine.backends.cpu.startup", None)
    backend = select()
    assert backend.name == "reference"
    assert "C++ compiler" in backend.warnings[0]
    for options in ({"backend": "cpu"}, {"quantization": "int8"}):
        with pytest.raises(StartupError, match="kernels are missing"):
            select(**options)


def test_half_on_a_cpu_is_bfloat16_and_says_so():
    backend = select(dtype="half")
    assert (backend.name, backend.dtype) == ("cpu", torch.bfloat16)
    assert "no float16" in backend.warnings[0]


def test_the_reference_can_be_asked_for():
    backend = select(backend="reference", dtype="float16")
    assert (backend.name, backend.dtype, backend.warnings) == ("reference", torch.float16, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "reference", "quantization": "int8"}, "int8 needs the cpu backend"),
        ({"quantization": "fp8"}, "fp8 needs a GPU"),
        ({"kv_cache_dtype": "fp8"}, "fp8 needs a GPU"),
        ({"backend": "cuda"}, "cannot run on device cpu"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_impossible_options_are_refused(native, options, message):
    with pytest.raises(StartupError, match=message):
        select(**options)


def test_a_cuda_device_goes_to_the_cuda_backend(native, monkeypatch):
    startup = SimpleNamespace(create_backend=lambda device, dtype, options: (device, dtype))
    monkeypatch.setitem(sys.modules, "headrace.engine.backends.cuda.startup", startup)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert select(device="auto") == (torch.device("cuda", 0), torch.bfloat16)
    assert select(device="cuda:1", dtype="float16") == (torch.device("cuda", 1), torch.float16)
    assert select(device="auto", backend="cpu").name == "cpu"
    with pytest.raises(StartupError, match="not the cuda backend"):
        select(device="cuda", quantization="int8")


def test_sizing_needs_nothing_that_only_linux_has(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)  # a Mac's performance cores
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5 << 30))
    assert (default_threads(tmp_path / "no"), available_memory(tmp_path / "no")) == (6, 5 << 30)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_threads_stay_within_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected
