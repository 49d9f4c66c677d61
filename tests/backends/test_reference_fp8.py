"""The meaning of FP8, against values worked out by hand."""

import torch

from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.select import select_backend
from headrace.engine.cache.specs import PagedKV
from headrace.engine.options import EngineOptions


def backend(**options):
    threads = torch.get_num_threads()
    return select_backend(
        EngineOptions(backend="reference", device="cpu", threads=threads, **options)
    )


def test_each_output_and_each_token_has_its_own_scale():
    ops = backend(quantization="fp8")
    # Beside a peak of 448, 17.5 rounds to 18 and 100 to 96, whatever power of two scales the row.
    weight = torch.tensor([[448, 17.5], [448 / 1024, 17.5 / 1024], [0, 0]])
    x = torch.tensor([[100.0, 448], [100 * 64, 448 * 64], [0, 0]])
    product = 96 * 448 + 448 * 18
    expected = product * torch.outer(torch.tensor([1, 64, 0]), torch.tensor([1, 1 / 1024, 0]))
    assert torch.equal(ops.linear(x, ops.pack(weight, torch.ones(3))), expected + 1)
    assert torch.equal(ops.embed(ops.pack(weight, lookup=True), torch.arange(3)), weight)


def test_the_cache_takes_a_byte_a_number_and_saturates():
    ops, shape = backend(kv_cache_dtype="fp8"), PagedKV(1, 2)
    assert 2 * ops.token_bytes(shape) == backend().token_bytes(shape) == 8
    batch, attention = ops.stage(simple_batch([([0], 0, [0])], 16)), Attention(1, 1, 2, 1.0)
    cache = ops.allocate_cache(ops.plan_cache([shape]), 1, 16).layer(0)
    ops.store(torch.ones(1, 2), torch.tensor([[17.5, -1e4]]), attention, cache, batch)
    assert ops.attend(torch.ones(1, 2), attention, cache, batch).tolist() == [[18, -448]]
