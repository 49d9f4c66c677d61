"""What only `amx` does. These run on a processor that has it, and under test_cpu_amx.py."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.backends.cpu_cases import assert_close, backends, make_batch, native, random
from tests.backends.quantized_cases import KINDS, random_weight
from tests.backends.test_cpu_attention import Layered, attention, either_kind, latent, qkv_for
from tests.experts import mixed, random_experts
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows

pytestmark = [
    pytest.mark.skipif("amx" not in native.instruction_sets(), reason="needs AMX"),
    pytest.mark.parametrize("isa", ["amx"]),
]


@pytest.fixture
def emulation():
    if not hasattr(process := ctypes.CDLL(None), "take_over_tiles"):
        pytest.skip("needs the emulation")
    return process


def only_loaded(emulation, call):
    """The addresses of the four-byte cells that tiles load during a call, and never store."""
    accesses = np.zeros((100_000, 5), np.int64)
    emulation.start_trace(ctypes.c_void_p(accesses.ctypes.data), ctypes.c_int64(len(accesses)))
    call()
    loaded, stored = set(), set()
    for address, stride, rows, size, stores in accesses[: emulation.end_trace()].tolist():
        for start in range(address, address + rows * stride, stride):
            (stored if stores else loaded).update(range(start, start + size, 4))
    return loaded - stored


@pytest.mark.parametrize(("rows", "inputs"), [(1, 32), (16, 70), (17, 1100), (70, 8300)])
def test_a_linear_rounds_as_the_instruction_is_known_to(isa, rows, inputs):
    x, weight = (
        (random(count, inputs) * random(count, inputs).mul(3).exp()).bfloat16().float()
        for count in (rows, 35)
    )
    expected = torch.zeros(rows, 35)
    padded = (F.pad(each, (0, -inputs % 32)).split(32, dim=1) for each in (x, weight))
    for a, b in zip(*padded, strict=True):
        products = (a[:, None] * b).unflatten(2, (16, 2))  # exact: [row, output, pair, even or odd]
        expected += sum(products.unbind(2)).sum(dim=2)
    ops, _ = backends(isa, "bfloat16")
    assert torch.equal(ops.linear(x, ops.pack(weight)), expected)


@pytest.mark.parametrize(("rows", "inputs"), [(600, 40), (129, 4200)], ids=["high", "sliced"])
def test_blocking_changes_no_bit(isa, rows, inputs):
    gate, up = random(2, 40, inputs) / inputs**0.5
    x, bias = random(rows, inputs), random(80)

    def results(ops, height):
        gated, plain = ops.pack_gated(gate, up, "silu", bias), ops.pack(up, bias[:40])
        unused = ops.stage(make_batch([([0], 0, 1)], 16))

        @ops.compile
        def stack(ops, x, _):
            return ops.add(ops.gated_linear(x, gated), ops.linear(x, plain))

        return torch.cat([stack(part, unused) for part in x.split(height)])

    ops, reference = backends(isa, "bfloat16")
    together = results(ops, rows)
    assert_close(together, results(reference, rows), ops)
    assert torch.equal(together, results(ops, 11))


def test_adapters_follow_the_last_slice(isa):
    linears = AdaptedLinears(backends(isa, "bfloat16")[0], inputs=8300)
    assert_rows_are_independent(linears, *mixed_rows(70, inputs=8300))


@pytest.mark.parametrize("quantized", [["gate", "up"], ["down"]], ids=str)
def test_experts_may_be_on_tiles_in_part(isa, quantized):
    router, experts = random_experts(256, 256)
    weights = {name: random_weight(next(iter(KINDS)), 256, 256) for name in quantized}
    experts, x = [replace(expert, **weights) for expert in experts], random(300, 256)

    def results(ops, x):
        return mixed(ops, ops.pack_router(router), ops.pack_experts(experts, "silu"), x)

    ops, vectors = (backends(name, "bfloat16")[0] for name in (isa, "avx512bf16"))
    together = results(ops, x)
    assert_close(together, results(vectors, x), ops)
    assert torch.equal(together[-3:], results(ops, x[-3:]))


@pytest.mark.parametrize(("rows", "inputs"), [(32, 1), (49, 64), (150, 700)])
def test_int8_has_the_bits_of_the_vector_kernel(isa, rows, inputs):
    x, (gate, up), bias = random(rows, inputs), random(2, 101, inputs), random(202)
    ours, theirs = (
        ops.gated_linear(x, ops.pack_gated(gate, up, "silu", bias))
        for ops, _ in (backends(name, "int8") for name in (isa, "avx512bf16"))
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("scheme", ["bfloat16", "int8"])
def test_another_library_may_release_or_reshape_the_tiles(isa, scheme, emulation):
    ops, _ = backends(isa, scheme)
    weight, x = ops.pack(random(100, 200)), random(32, 200)
    spec = attention(4, 1, 16)
    layer, qkv = Layered(backends(isa, "bfloat16")[0], spec), qkv_for(spec, 1)
    for call in (lambda: ops.linear(x, weight), lambda: layer(qkv, ([0], 0, 1))):
        expected = call()
        for _ in range(2):
            emulation.take_over_tiles()
            assert torch.equal(call(), expected)


@pytest.mark.parametrize(
    ("scheme", "rows", "rows_read", "columns_read"),
    [
        ("bfloat16", 1, 1, 64),
        ("bfloat16", 15, 15, 64),
        ("bfloat16", 33, 48, 64),
        ("int8", 47, 32, 48),
    ],
)
def test_a_linear_reads_its_padded_operands_and_no_more(
    isa, scheme, rows, rows_read, columns_read, emulation
):
    ops, _ = backends(isa, scheme)
    weight, x = ops.pack(random(33, 70)), random(rows, 70)
    cells = only_loaded(emulation, lambda: ops.linear(x, weight))
    assert 4 * len(cells) == (rows_read + columns_read) * 96 * (1 if scheme == "int8" else 2)


@either_kind(attention(3, 1, 80), latent(3, 70, 10))
def test_attention_reads_its_own_pages_and_no_more(isa, spec, emulation):
    ops, _ = backends(isa, "bfloat16")
    layer, table = Layered(ops, spec, blocks=9), [7, 1, 3, 8, 5]
    cells = only_loaded(emulation, lambda: layer(qkv_for(spec, 1), (table, 70, 1)))
    [memory] = layer.cache.block_views()
    first, end = (16 * place.start for place in layer.cache.layout.layers[1:])
    starts = [memory[block].data_ptr() for block in range(len(memory))]
    in_cache = {cell for cell in cells if starts[0] <= cell < starts[-1] + 2 * memory.stride(0)}
    own = (range(starts[block] + first, starts[block] + end, 4) for block in table)
    assert in_cache == {cell for page in own for cell in page}
