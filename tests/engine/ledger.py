"""A model made to catch bookkeeping faults.

Its cache holds the tokens themselves, and its logits depend exactly on every token that it reads
back through the block table. So a stale, lost or foreign block changes the logprobs. A layer
whose window is `RECURRENT` keeps a hash of all its tokens instead, which does the same for states.
"""

import asyncio
import contextlib
import threading
from pathlib import Path

import numpy as np
import torch

from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.cache.specs import PagedKV, RecurrentState
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.engine import Engine
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import Model
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.transport.process import Launch, ProcessClient
from tests.tiny import EOS, VOCAB

STATES = 1009
RECURRENT = None
NAN_TOKEN = 258  # any context with it gives NaN logits
CRASH_TOKEN = 257  # any step with it raises


class LateBackend(ReferenceBackend):
    """Overlaps steps, as a GPU does, and lets a test look at each one just before it ends."""

    overlaps = True

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.batch = None
        self.before_end = lambda batch: None
        self.in_flight = self.most_in_flight = self.pending_tokens = 0

    def stage(self, batch, previous=None):
        self.batch = batch
        self.pending_tokens += int((batch.token_ids < 0).sum())
        return super().stage(batch, previous)

    def download(self, tensors):
        batch, self.batch, wait = self.batch, None, super().download(tensors)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

        def end():
            self.in_flight -= 1
            if batch is not None:
                self.before_end(batch)
            return wait()

        return end


class Ledger(Model):
    def __init__(self, folder, late=False, layer_windows=(0,), **info):
        self.backend = (
            LateBackend() if late else ReferenceBackend(torch.device("cpu"), torch.float32)
        )
        self.cache_specs = [
            RecurrentState(2) if window is RECURRENT else PagedKV(1, 1, window)
            for window in layer_windows
        ]
        facts = {"context_length": 512, "eos_token_ids": frozenset([EOS])} | info
        self.info = ModelInfo(
            folder=Path(folder),
            architecture="Ledger",
            model_type="ledger",
            vocab_size=VOCAB,
            hidden_size=2,
            body_parameters=10_000,
            attention_width=1,
            **facts,
        )
        generator = torch.Generator().manual_seed(0)
        # The last token matters most, so that greedy text repeats itself and drafts often stand.
        self.by_token = torch.randn(VOCAB, VOCAB, generator=generator) * 3
        self.by_token[:, CRASH_TOKEN:] = -100
        self.by_state = torch.randn(STATES, VOCAB, generator=generator) * 0.5
        self.computed = 0
        self.gate = threading.Event()  # cleared, it holds the next step
        self.gate.set()

    def bind(self, caches):
        self.layers = [each for each in caches if not isinstance(each, torch.Tensor)]
        self.states = [each.numpy() for each in caches if isinstance(each, torch.Tensor)]

    def embed(self, batch):
        return batch.token_ids[:, None].float()

    def forward(self, embeddings, batch):
        assert self.gate.wait(30)
        tokens = embeddings[:, 0].numpy()
        if CRASH_TOKEN in tokens:
            raise RuntimeError("a secret of another request")
        self.computed += len(tokens)
        paged = [self.attend(tokens, batch.host, layer) for layer in self.layers]
        states = np.array(paged + [self.recur(tokens, batch.host, own) for own in self.states])
        mixed = np.where((states < 0).any(axis=0), -1, states.sum(axis=0) % STATES)
        return torch.tensor(np.stack([tokens, mixed], axis=1), dtype=torch.float32)

    def attend(self, tokens, host, layer):
        size, group, layer_window = layer.cache.block_size, layer.group, layer.spec.window
        # Each [blocks, block_size]: a token in its key's place, and its position in its value's.
        stored_tokens, stored_positions = (
            p[..., 0, 0].numpy() for p in layer.cache.pages[layer.index]
        )
        stored_tokens[np.divmod(host.slots[group], size)] = tokens
        stored_positions[np.divmod(host.slots[group], size)] = host.positions
        states = []
        for s, table in enumerate(host.block_tables[group]):
            sinks, window, dropped = host.sinks[s], host.windows[s], host.dropped[s]
            for position in host.positions[host.starts[s] : host.starts[s + 1]]:
                seen = np.arange(position + 1)
                if window:
                    seen = seen[(seen < sinks) | (seen > position - window)]
                if layer_window:
                    seen = seen[seen > position - layer_window]
                index = np.where(seen < sinks, seen, seen - dropped)
                slots = table[index // size], index % size
                assert (stored_positions[slots] == seen).all()
                state = int(stored_tokens[slots].astype(int) @ (seen + 1)) % STATES
                states.append(-1 if NAN_TOKEN in stored_tokens[slots] else state)
        return states

    def recur(self, tokens, host, slots):
        named = [*host.states, *host.saves[host.saves >= 0]]
        assert len(set(named)) == len(named)
        hashes = []
        for slot, first, end in zip(host.states, host.starts, host.starts[1:], strict=False):
            count, digest = map(int, slots[slot]) if host.positions[first] else (0, 0)
            assert count == host.positions[first]
            for token, save in zip(tokens[first:end], host.saves[first:end], strict=True):
                count, digest = count + 1, (31 * digest + int(token)) % 1_000_003
                slots[[slot, save] if save >= 0 else slot] = count, digest
                hashes.append(digest)
        return hashes

    def logits(self, hidden):
        tokens, states = hidden.long().T
        logits = self.by_token[tokens] + self.by_state[states]
        return logits.masked_fill(states[:, None] < 0, torch.nan)


class FixedCost(CostModel):
    """So many seconds for a step, a token and an operation on an image. It learns nothing."""

    learns = False

    def __init__(self, step=0.01, token=0.001, flop=0):
        self._weights, self._rates = step, [token, 0, 0, 0, flop]


def load_ledger(late, layer_windows, options):
    return Ledger(options.model, late, layer_windows)


@contextlib.asynccontextmanager
async def engine_in_a_child(folder, load_model=None, **options):
    options = EngineOptions(model=folder, **options)
    client = ProcessClient(Launch(options, load_model=load_model))
    try:
        client.wait_until_loaded()
        await client.connect()
        yield AsyncEngine(client, options)
    finally:
        client.shut_down()


def ledger_engine(folder, late=False, info=None, **options):
    model = Ledger(folder, late, **info or {})
    engine = Engine(model, **{"block_size": 2, "kv_cache_tokens": 4096} | options)
    model.computed = 0
    return engine, model


async def finish(submitted):
    (result,) = await (await submitted).results()
    return result


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
