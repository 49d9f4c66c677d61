"""What a router learns from a worker: its model, load, tokenizer and cache."""

import hashlib
import io
import json
import os
import shutil
import zipfile
from pathlib import Path

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.app.live import wait_until
from tests.rpc.live import fails, key, request
from tests.tiny import EOS, VOCAB


def subscribe(server, start=0, metadata=()):
    wanted = common.SubscribeKvEventsRequest(start_sequence_number=start)
    stream = server.worker.SubscribeKvEvents(wanted, metadata=metadata, timeout=60)
    stream.initial_metadata()  # comes at once, or the router would wait for ever
    return stream


def test_model_and_server_info(server, tiny_llama):
    model = server.worker.GetModelInfo(pb.GetModelInfoRequest())
    assert (model.served_model_name, model.tokenizer_path) == ("tiny", tiny_llama)
    assert (model.model_type, model.architectures) == ("llama", ["LlamaForCausalLM"])
    assert (model.is_generation, model.supports_vision) == (True, False)
    assert (model.max_context_length, model.vocab_size) == (2048, VOCAB)
    assert (model.eos_token_ids, model.bos_token_id, model.pad_token_id) == ([EOS], 1, 0)

    info = server.worker.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.block_size, info.data_parallel_size, info.kv_connector) == (16, 1, "")
    assert info.uptime_seconds > 0


def test_loads_show_the_batch_and_the_queue(serve):
    server = serve(max_num_seqs=1)
    with server.stepping():
        calls = [server.worker.Generate(request([5] * 40))]
        wait_until(lambda: server.stats().running)
        calls.append(server.worker.Generate(request([6] * 30)))
        wait_until(lambda: server.stats().waiting)
        (load,) = server.worker.GetLoads(pb.GetLoadsRequest()).loads
        assert server.worker.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 2
    assert (load.num_running_reqs, load.num_waiting_reqs, load.num_total_reqs) == (1, 1, 2)
    assert (load.num_used_tokens, load.max_total_num_tokens) == (48, 8192)
    assert (load.token_usage, load.num_waiting_uncached_tokens) == (48 / 8192, 30)
    with fails("INVALID_ARGUMENT", "dp_rank"):
        server.worker.GetLoads(pb.GetLoadsRequest(dp_rank=1))


def test_the_tokenizer_comes_as_a_flat_zip_in_pieces(serve, tiny_llama, tmp_path):
    folder = Path(shutil.copytree(tiny_llama, tmp_path / "model"))
    (folder / "keys.toml").write_text("not for callers")
    config = {"temperature": 0.6, "eos_token_id": EOS, "note": os.urandom(100_000).hex()}
    (folder / "generation_config.json").write_text(json.dumps(config))
    worker = serve(str(folder)).worker

    *pieces, last = worker.GetTokenizer(common.GetTokenizerRequest())
    assert {(len(piece.data), piece.sha256) for piece in pieces} == {(64 * 1024, "")}
    data = b"".join(piece.data for piece in (*pieces, last))
    assert last.sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    files = {path.name for path in folder.iterdir()} - {"model.safetensors", "keys.toml"}
    assert set(archive.namelist()) == files
    assert archive.read("tokenizer.json") == (folder / "tokenizer.json").read_bytes()

    defaults = worker.GetModelInfo(pb.GetModelInfoRequest()).default_sampling_params_json
    assert json.loads(defaults) == {"temperature": 0.6}


def test_kv_events_follow_the_block_pool(serve):
    server = serve(kv_cache_tokens=64)
    server.complete([9] * 20, max_tokens=1)  # before the subscription, so never announced
    server.worker.FlushCache(common.FlushCacheRequest())
    events, prompt = subscribe(server), list(range(10, 59))

    server.complete(prompt[:33], max_tokens=1)
    first = next(events)
    (stored,) = [event.stored for event in first.events]
    assert [block.token_ids for block in stored.blocks] == [prompt[:16], prompt[16:32]]
    assert {block.block_size for block in stored.blocks} == {16}
    assert not stored.HasField("parent_block_hash")

    server.complete(prompt, max_tokens=1)
    second = next(events)
    (longer,) = [event.stored for event in second.events]
    assert longer.parent_block_hash == stored.blocks[-1].block_hash
    assert [block.token_ids for block in longer.blocks] == [prompt[32:48]]

    server.complete([8] * 60, max_tokens=1)  # takes every block
    third = next(events)
    evicted = {block for event in third.events for block in event.removed.block_hashes}
    assert evicted == {block.block_hash for block in (*stored.blocks, *longer.blocks)}
    assert [batch.sequence_number for batch in (first, second, third)] == [1, 2, 3]

    replay = subscribe(server, start=2)
    assert [next(replay), next(replay)] == [second, third]
    with fails("OUT_OF_RANGE", "cannot be replayed"):
        next(subscribe(server, start=1000))


def test_events_and_flushes_cover_only_the_callers_key(keyed):
    prompts = {"alice": [21] * 17, "bob": [22] * 17}
    streams = {name: subscribe(keyed, metadata=key(name)) for name in prompts}

    def cached(name):
        return keyed.complete(prompts[name], max_tokens=1, metadata=key(name)).cached_tokens

    assert [cached("alice"), cached("bob")] == [0, 0]
    assert keyed.worker.FlushCache(common.FlushCacheRequest(), metadata=key("alice")).success
    assert [cached("alice"), cached("bob")] == [0, 16]

    (alices,), (bobs,) = (next(stream).events[0].stored.blocks for stream in streams.values())
    assert (alices.token_ids, bobs.token_ids) == ([21] * 16, [22] * 16)
    removed = next(streams["alice"]).events[0].removed.block_hashes
    assert alices.block_hash in removed
    assert bobs.block_hash not in removed
    assert keyed.complete(prompts["bob"], max_tokens=1, metadata=key("alice")).cached_tokens == 0
