"""Finds the tensors of 2^31 elements or more that a launch reaches with 32-bit offsets alone."""

import re

from torch import Tensor
from triton._C.libtriton import ir
from triton._utils import find_paths_if, get_iterable_path
from triton.compiler import ASTSource

from tests.backends.cuda_offline.launches import TARGET

_PASSING_ON = ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.bitcast")


def overflowing(launch):
    """Returns their names."""
    values = list(launch.bound[0].values())
    if not (large := find_paths_if(values, lambda _, value: span(value) >= 2**31)):
        return []
    text, parameters = _inlined(launch)
    names = re.findall(r"(%[\w.]+): ", re.search(r"tt\.func public.*", text)[0])
    narrow = {name: path for name, path in zip(names, parameters, strict=True) if path in large}
    found = set()
    for result, operation, pointer, rest in re.findall(
        r"^\s*(?:(%[\w.]+) = )?([\w.]+) (%[\w.]+)(.*)", text, re.MULTILINE
    ):
        narrow.pop(result, None)  # a name comes again in another region
        if pointer in narrow and operation in ("tt.load", "tt.store"):
            found.add(launch.kernel.arg_names[narrow[pointer][0]])
        is_widened = operation == "tt.addptr" and re.search(r"i64>?( loc.*)?$", rest)
        if pointer in narrow and operation in _PASSING_ON and not is_widened:
            narrow[result] = narrow[pointer]
    return sorted(found)


def span(value):
    if not isinstance(value, Tensor):
        return 0
    return sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))


def _inlined(launch):
    """Triton's first IR, and where each of its parameters stands among the arguments."""
    kernel, backend = launch.kernel, launch.kernel.device_caches[0][3]
    options, signature, constants, attributes = kernel._pack_args(
        backend, launch.bound[2], *launch.bound
    )
    source, context, stages = ASTSource(kernel, signature, constants, attributes), ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(TARGET, options, functions, backend.get_module_map(), context)
    kinds = list(signature.values())
    leaves = find_paths_if(kinds, lambda _, kind: kind != "constexpr")
    assert not any(get_iterable_path(kinds, path).startswith("tensordesc") for path in leaves)
    return str(stages["ttir"](module, {})), list(leaves)
