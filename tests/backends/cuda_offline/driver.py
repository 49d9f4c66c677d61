"""Puts Triton's own compiler and launcher on top of a stand-in for the driver library."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia import driver

_SCRATCH_POINTERS = 2  # that Triton adds to every kernel's parameters


def launch_on_a_stand_in(capability):
    """Returns the dictionary that the launched binaries will gather in."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        options = ["-shared", "-fPIC", f"-I{driver.include_dirs[0]}", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = folder
        active = driver.CudaDriver()
    active.get_device_capability = lambda device: divmod(capability, 10)
    active.get_current_device, active.get_current_stream = lambda: 0, lambda device: 0
    triton.runtime.driver.set_active(active)

    launched, run = {}, triton.JITFunction.run

    def run_and_note(*arguments, **named):
        binary = run(*arguments, **named)
        launched[binary.hash] = binary
        return binary

    triton.JITFunction.run = run_and_note
    return launched


def facts_of(binary):
    ptx, loop_ir = binary.asm["ptx"], binary.asm["ttir"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    declared = len(re.findall(r"^\s*\.param .*_param_\d+", ptx, re.MULTILINE))
    arrays = sum(-(-int(n) // 16) * 16 for n in re.findall(r"__local_depot\d+\[(\d+)", ptx))
    narrow = r"ld\.global[.\w:]*?(?<!\.v\d)\.[bus](?:8|16)\b"
    return {
        "name": binary.name,
        "constants": {
            binary.src.fn.arg_names[path[0]]: str(value)
            for path, value in binary.src.constants.items()
            if len(path) == 1 and value is not None
        },
        "warps": binary.metadata.num_warps,
        "shared": binary.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]) - arrays,
        "unfilled_parameters": declared - len(binary.run.kernel_signature) - _SCRATCH_POINTERS,
        # With the width of its operands, this decides the order in which the inputs are added.
        "instructions": sorted(set(re.findall(r"\b(tcgen05\.mma|wgmma\.mma|mma\.sync)", ptx))),
        "operands": sorted(set(re.findall(r"kWidth = \d+", binary.asm["ttgir"]))),
        "fp8_units": bool(re.search(r"mma\S*\.e4m3\.e4m3|kind::f8f6f4", ptx)),
        "narrow_loads": len(re.findall(narrow, ptx)),
        "conversions": len(re.findall(r"cvt\.rn\.b?f(?:16|32)\.[us]\d", ptx)),  # from integers
        "reductions": loop_ir.count('"tt.reduce"'),
    }
