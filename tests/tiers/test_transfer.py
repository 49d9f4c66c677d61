"""A prefill engine and a decode engine, over a real socket on loopback."""

import asyncio
import json
import socket
import time
from dataclasses import replace

import pytest

from headrace.engine.errors import StartupError
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from headrace.engine.tiers import receiver, wire
from headrace.engine.tiers.tickets import Ticket
from tests.engine.ledger import RECURRENT, until
from tests.engine.test_workloads import assert_all_blocks_free
from tests.tiers.support import PARAMS, PROMPT, SECRET, Gate, answer, ask, push_out, tier

ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture
def worker(open_engine):
    def worker(role, **options):
        return open_engine(kv_role=role, **{"kv_transfer_secret": SECRET} | options)[0]

    return worker


async def prefill(engine, prompt=PROMPT, tenant=""):
    await ask(engine, prompt, Caller(tenant), ONE_TOKEN)
    return await engine.offer_blocks(Prompt(prompt), tenant)


async def decode(engine, ticket, tenant="", params=PARAMS):
    return await ask(engine, PROMPT, Caller(tenant, kv_ticket=ticket), params)


def exports_of(engine):
    return engine.core.tiers.restorer._device.io, "export_block"


async def test_the_decode_worker_computes_one_token_of_the_prompt(worker, expected):
    source, sink = worker("prefill"), worker("decode")
    for sent in (10, 10):  # the second time it has the blocks, and only says so
        ticket = await prefill(source)
        assert source.stats().used_blocks == 10
        result = await decode(sink, ticket)
        assert (answer(result), result.prompt.cached_tokens) == (expected, 40)
        await until(lambda: not source.stats().used_blocks)
        assert tier(source, "transfer").saved_blocks == sent
    assert_all_blocks_free(source)
    assert_all_blocks_free(sink)
    assert await prefill(source, [5, 6, 7]) == ""


@pytest.mark.parametrize("layers", [(0, 5), (0, RECURRENT)], ids=str)
async def test_windows_and_recurrent_states_cross(worker, layers):
    info, params = {"layer_windows": layers}, replace(PARAMS, prompt_logprobs=None)
    source, sink = worker("prefill", info=info), worker("decode", info=info)
    result = await decode(sink, await prefill(source), params=params)
    assert (result.prompt.cached_tokens, tier(sink, "transfer").restored_blocks) == (40, 10 + 1)
    assert result.outputs == (await ask(source, params=params)).outputs


async def test_an_offer_expires(worker, expected):
    source = worker("prefill", kv_transfer_ttl=0.02)
    ticket = await prefill(source)
    await until(lambda: not source.stats().used_blocks)
    result = await decode(worker("decode"), ticket)
    assert (answer(result), result.prompt.cached_tokens) == (expected, 0)
    assert_all_blocks_free(source)


async def test_an_offer_gives_way_to_requests(worker, expected):
    ticket = await prefill(source := worker("prefill"))
    await push_out(source)
    assert answer(await decode(worker("decode"), ticket)) == expected
    assert_all_blocks_free(source)


@pytest.mark.parametrize("fault", ["flushed", "silent", "damaged"])
async def test_the_rest_is_computed_when_a_transfer_fails(worker, expected, monkeypatch, fault):
    monkeypatch.setattr(receiver, "_SILENCE", 0.3 if fault == "silent" else 30)
    source, sink = worker("prefill"), worker("decode")
    ticket, gate = await prefill(source), Gate(*exports_of(source), free=4)
    decoding = asyncio.create_task(decode(sink, ticket))
    await until(gate.reached.is_set)
    if fault == "flushed":
        source.flush_cache()
    elif fault == "damaged":
        (offer,) = source.core.tiers.sender._offers.values()
        offer.authenticator.checksum = lambda key, row: bytes(16)
    if fault != "silent":
        gate.open()
    result = await decoding
    gate.open()
    assert (answer(result), result.prompt.cached_tokens) == (expected, 4 * 4)
    assert tier(sink, "transfer").failures == 1
    assert_all_blocks_free(sink)


async def test_an_abort_in_mid_transfer_loses_no_block(worker):
    source, sink = worker("prefill"), worker("decode")
    ticket, gate = await prefill(source), Gate(*exports_of(source), free=4)
    generation = await sink.submit([PROMPT], PARAMS, Caller(kv_ticket=ticket))
    await until(gate.reached.is_set)
    generation.abort()
    gate.open()
    await sink.idle()
    await until(lambda: not source.stats().used_blocks)
    assert_all_blocks_free(sink)
    assert_all_blocks_free(source)


async def test_a_ticket_that_was_not_signed_leads_nowhere(worker, expected, caplog):
    real = await prefill(worker("prefill"))
    sink = worker("decode")
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        genuine = Ticket.verify(real, SECRET)
        moved, envelope = replace(genuine, port=own.getsockname()[1]), json.loads(real)
        tickets = [
            json.dumps(envelope | {"ticket": json.loads(moved.sign(SECRET))["ticket"]}),
            moved.sign("another secret altogether"),
            replace(moved, expires_at=time.time() - 3600).sign(SECRET),
            replace(moved, fingerprint="other weights").sign(SECRET),
            json.dumps(json.loads(moved.sign(SECRET)) | {"version": 2}),
            *("{", "[]", "null", "[" * 9999, '{"ticket": 1, "signature": "", "version": 1}'),
            json.dumps(envelope | {"ticket": "\ud800"}),
        ]
        for ticket in tickets:
            result = await decode(sink, ticket)
            assert (answer(result), result.prompt.cached_tokens) == (expected, 0)
            sink.flush_cache()
        with pytest.raises(BlockingIOError):
            own.accept()
    assert tier(sink, "transfer").failures == len(tickets)
    assert "do both workers have the same secret?" in caplog.text


async def test_a_block_goes_only_to_the_holder_of_its_ticket(worker):
    source = worker("prefill", kv_cache_tokens=256)
    mine, other = [Ticket.verify(await prefill(source, p), SECRET) for p in (PROMPT, [8] * 41)]
    context = source.core.cache.new_context("")
    context.append_prompt(PROMPT)

    def fetch(secret, ticket_id):
        request = wire.REQUEST.pack(wire.MessageAuthenticator(secret, ticket_id).access_token, 1)
        with socket.create_connection(("127.0.0.1", mine.port), 5) as peer:
            peer.sendall(request + wire.BLOCK.pack(context.prefix_digests()[0], 0))
            return len(peer.makefile("rb").read())

    assert fetch(SECRET, "made up") == fetch(SECRET, other.id) == fetch("a guess", mine.id) == 0
    assert fetch(SECRET, mine.id) == 16 + 64


async def test_a_ticket_is_of_no_use_to_another_key(worker):
    ticket = await prefill(worker("prefill"), tenant="alice")
    assert (await decode(worker("decode"), ticket, "bob")).prompt.cached_tokens == 0


def test_settings_that_cannot_work_are_refused(worker):
    with pytest.raises(StartupError, match="kv_transfer_secret of at least 16"):
        EngineOptions(kv_role="decode", kv_transfer_secret="short")
    with pytest.raises(StartupError, match="must name this machine"):
        EngineOptions(kv_transfer_host="0.0.0.0")
    with pytest.raises(StartupError, match="for KV transfer: Address already in use"):
        worker("prefill", kv_transfer_port=worker("prefill").core.tiers.sender.port)
    assert SECRET not in repr(EngineOptions(kv_transfer_secret=SECRET))
