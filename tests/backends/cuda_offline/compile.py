"""Compiles the kernels for a GPU that is not there: `python -m ... CAPABILITY [all]` prints JSON.

The backend's own operations are called on CPU tensors, and launched on a stand-in for the
driver, so what is compiled is what a device would be given, specializations included.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import torch

from headrace.engine.backends.cuda import tiles
from headrace.engine.backends.cuda.kernels.matmul import fixed_order_linear
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.layers import Expert, Norm
from headrace.engine.backends.sampling import Penalties, SampleRow, SamplingBatch
from tests.backends.cuda_offline.driver import facts_of, launch_on_a_stand_in
from tests.backends.quantized_cases import random_weight
from tests.delta import state_batch
from tests.experts import mixed, random_experts
from tests.gpu.support import CPU, Span, make_batch, make_cache, tuned
from tests.gpu.test_attention import make_attention, store_and_attend
from tests.gpu.test_latent_attention import Layer
from tests.gpu.test_recurrent import convolution, delta, scan
from tests.relative import RelativeLayer
from tests.sparse import SparseLayer

# Between them they take every branch of the packed kernels.
KINDS = ["awq", "Q5_K", "Q6_K", "act_order", "w8a8", "fp8_block", "IQ2_XS", "NVFP4"]
WITH_EVERY_TILE = {"Q5_K", "w8a8"}  # codes that share a byte, and codes that fill one


def compile_all(capability, every_tile):
    compiled = launch_on_a_stand_in(capability)

    def backend(paths=None, **options):
        ops = tuned(torch.bfloat16, CPU, paths, **options)
        ops.instruction_set = f"sm_{capability}"
        return ops

    shapes = [make_attention(CPU, 32, 8, 128)]
    if every_tile:
        shapes.append(make_attention(CPU, 14, 2, 64, sinks=True))
        shapes.append(make_attention(CPU, 8, 2, 256, pairs=32, window=512, normed=True))
        shapes.append(make_attention(CPU, 8, 1, 512))
    kinds = {}  # of the weight that each binary was made for

    def launch(function, *arguments, kind=None):
        function(*arguments)
        kinds.update({key: kind for key in compiled if key not in kinds})

    for ops in (backend(), backend(Paths("cublas", "by row"))):
        launch(launch_attention, ops, shapes)
        launch(launch_the_rest, ops)
        launch(launch_lora, ops)
    for kind in ("dense", "mxfp4"):
        launch(launch_experts, ops, kind == "mxfp4", kind=kind)
    for function in (launch_recurrent, launch_elementwise, launch_sparse, launch_streams):
        launch(function, ops)
    launch(launch_relative, ops, every_tile)
    for kind in KINDS if every_tile else KINDS[:1]:
        launch(launch_packed, backend(), kind, every_tile and kind in WITH_EVERY_TILE, kind=kind)
    if every_tile:
        launch(launch_packed_experts, backend(), kind="act_order")
        launch(launch_attention, backend(Paths("one tile")), shapes[:1])
        launch(launch_tiles, backend())
        launch(launch_apart, backend(), shapes[2])
        for heads in (20, 128):
            launch(launch_latent, backend(enforce_eager=True), heads)
        launch(launch_latent, backend(Paths("one tile", graphs="none")), 20)
    if capability >= 89:
        ops = backend(quantization="fp8", kv_cache_dtype="fp8")
        launch(launch_the_rest, ops, kind="fp8")
        launch(launch_blocks, ops, every_tile, kind="fp8 in blocks")
        if every_tile:
            launch(launch_attention, ops, shapes[:1])
            launch(launch_tiles, ops, kind="fp8")
            launch(launch_latent, backend(kv_cache_dtype="fp8", enforce_eager=True), 20)
    return [(binary, kinds[key]) for key, binary in compiled.items()]


def attention_batches(ops):
    for first, count in ((0, 1), (0, 32), (900, 1), (900, 3), (900, 17)):
        yield count, ops.stage(make_batch([Span([0] * 64, first, count)]))


def launch_attention(ops, shapes):
    for attention in shapes:
        heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_dim
        layer, widths = make_cache(ops, kv_heads, size, 1).layer(0), [heads, kv_heads, kv_heads]
        many = 32, ops.stage(make_batch([Span([0] * 64, 900)] * 32))
        for count, batch in (*attention_batches(ops), many):
            qkv = torch.zeros(count, sum(widths) * size, dtype=ops.dtype)
            parts = qkv.split([n * size for n in widths], dim=1)
            ops.store_and_attend(*parts, attention, layer, batch)


def launch_apart(ops, attention):
    """Storing and attending with no fusion, as where layers share their keys."""
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_dim
    qkv, (_, batch) = torch.zeros(1, (heads + 2 * kv_heads) * size), next(attention_batches(ops))
    store_and_attend(ops, qkv, attention, make_cache(ops, kv_heads, size, 1).layer(0), batch)


def launch_latent(ops, heads):
    layer = Layer(ops, heads, 512, 64, blocks=1)
    for count, batch in attention_batches(ops):
        layer.compiled(torch.zeros(count, layer.width, dtype=ops.dtype), batch)


def launch_tiles(ops):
    """Every tile shipped for this card, with the largest result and the longest epilogue."""
    weight = torch.zeros(16, 4096)
    head, gated = ops.pack(weight), ops.pack_gated(weight, weight, "silu", torch.zeros(32))
    itemsize, shapes = head.weight.itemsize, [*tiles._H100_HALF, *tiles._H100_FP8]
    ladders = [tiles.shipped_ladder(ops.instruction_set, *shape, itemsize) for shape in shapes]
    x, scales = head.weight, head.scales
    for tile in {tiles.plain_tile(itemsize)}.union(*ladders):
        fixed_order_linear(x, scales, head, tile, torch.float32)
        fixed_order_linear(x, scales, gated, tile, ops.dtype)


def launch_blocks(ops, every_tile):
    weight = random_weight("fp8_block", 32, 4096)
    linear = ops.pack_gated(weight, weight, "silu", torch.zeros(64))
    for rows in tiles.ROWS if every_tile else (1,):
        ops.gated_linear(torch.zeros(rows, 4096), linear)


def launch_experts(ops, packed):
    router, each = random_experts(256, 128, packed=packed)
    activation = "clamped_swiglu" if packed else "silu"
    router, experts = ops.pack_router(router), ops.pack_experts(each, activation)
    for rows in (1, 3, 200):
        x = torch.zeros(rows, 256)
        ops.route_and_mix(x, router, x, experts)
    if packed:
        return
    router, each = random_experts(256, 128, 8)
    ones = torch.ones(8)
    router = replace(router, scoring="sigmoid", choice_bias=ones, groups=4, scales=ones)
    ungated = ops.pack_experts([replace(e, gate=None) for e in each], "relu2")
    mixed(ops, ops.pack_router(router), ungated, torch.zeros(1, 256))


def launch_packed(ops, kind, every_tile):
    weight = random_weight(kind, 32, 512)
    linear = ops.pack_gated(weight, weight, "silu", torch.zeros(64))
    for rows in (1, 3, 100, 300) if every_tile else (1, 3):
        ops.gated_linear(torch.zeros(rows, 512), linear)
    table = ops.pack(weight, lookup=True)
    for first in range(3):
        ops.embed(table, torch.zeros(4, dtype=torch.int32)[first:])
    if every_tile:
        ops.logits(torch.zeros(300, 512), table)


def launch_packed_experts(ops):
    weight = random_weight("act_order", 256, 256)
    router = ops.pack_router(random_experts(256, 8)[0])
    experts = ops.pack_experts([Expert(weight, weight, weight)] * 5, "silu")
    for rows in (1, 200):
        mixed(ops, router, experts, torch.zeros(rows, 256))


def launch_lora(ops):
    weight, bank = torch.zeros(16, 4096), ops.lora_bank(2, 16, 64)
    plain, gated = ops.pack(weight), ops.pack_gated(weight, weight, "silu", torch.zeros(32))
    plain.lora = bank.add(4096, [16], gated=False)
    gated.lora = bank.add(4096, [16, 16], gated=True)
    bank.select(np.zeros(1, np.int32))
    ops.linear(weight[:1], plain)
    ops.gated_linear(weight[:1], gated)
    bank.select(None)


def launch_recurrent(ops):
    for operation, layer, widths in (
        delta(16, 32, 128, 128, CPU),
        scan(64, 64, 8, 128, CPU),
        convolution(3, 2048, CPU, biased=True),
    ):
        states = torch.empty(1, layer.state_size)
        for count in (1, 3, 16):
            inputs = torch.zeros(count, sum(widths), dtype=ops.dtype).split(widths, dim=1)
            batch = ops.stage(state_batch([(0, 0, count)]))
            getattr(ops, operation)(*inputs, layer, states, batch)


def launch_sparse(ops):
    layer = SparseLayer(ops, heads=16, size=256, index_heads=4, dim=128, chosen=512, blocks=1)
    for count, batch in attention_batches(ops):
        layer(torch.zeros(count, layer.width, dtype=ops.dtype), batch)


def launch_relative(ops, every_tile):
    layer = RelativeLayer(ops, heads=6, size=128, profiles=16, extent=1024, blocks=1)
    for first, count in ((900, 1), (0, 32))[: 1 + every_tile]:
        host = make_batch([Span([0] * 64, first, count)])
        host.states, host.saves = np.zeros(1, np.int32), np.full(count, -1, np.int32)
        x = torch.zeros(count, layer.width, dtype=ops.dtype)
        layer(x, ops.stage(host))
    ops.gated_linear(x, ops.pack_gated(x, x, "softcapped_swiglu"))


def launch_streams(ops):
    x = torch.zeros(3, 4 * 2048, dtype=ops.dtype)
    ops.add_to_streams(x.float(), ops.mix_streams(x, x, 4), x[:, :4])
    ops.gate_by_match(x[:, :2048], x, x)


def launch_elementwise(ops):
    grouped = ops.pack_grouped([torch.zeros(512, 128)] * 32)
    for count, batch in attention_batches(ops):
        x = torch.zeros(count, 4096, dtype=ops.dtype)
        ops.activate(x, "relu2")
        ops.activate_and_multiply(x[:, :1], "sigmoid", x)
        ops.scale_by_position(x, 0.1, 16384, batch)
        ops.norm(x, Norm(torch.ones(4096), 1e-5, groups=8))
        ops.grouped_linear(x, grouped)
        ops.add_ranks(torch.stack([x, x]))


def launch_the_rest(ops):
    weight, bias, norm = torch.zeros(16, 4096), torch.zeros(32), Norm(torch.ones(4096), 1e-5)
    down, head = ops.pack(weight.T), ops.pack(weight)
    for rows in (1, 3, 16):
        residual = torch.zeros(rows, 4096)
        x = ops.norm(residual, norm)
        for activation, branch_norm in (("silu", None), ("gelu_tanh", norm)):
            gated = ops.gated_linear(x, ops.pack_gated(weight, weight, activation, bias))
            ops.add_and_norm(residual, ops.linear(gated, down), branch_norm, norm, True)
        ops.logits(x, head)
        logits = torch.zeros(rows, 128_256)
        penalties = Penalties(1, 1, 1, np.zeros(rows, np.int32), 0)
        ops.sample(logits, SamplingBatch.of([SampleRow(temperature=1, top_k=2)] * rows))
        ops.sample(
            logits,
            SamplingBatch.of([SampleRow(penalties=penalties, top_logprobs=rows)]),
            torch.zeros(1, 3),
        )


if __name__ == "__main__":
    binaries = compile_all(int(sys.argv[1]), every_tile="all" in sys.argv)
    print(json.dumps([facts_of(binary) | {"kind": kind} for binary, kind in binaries]))
