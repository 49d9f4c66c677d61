import json
import math
import re

import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.app.rpc.sampling import worker_params
from tests.app.live import wait_until
from tests.rpc.live import fails, request
from tests.tiny import EOS, VOCAB

PROMPT = "Once upon a time"


def over_http(server, **fields):
    usual = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=usual | fields | {"return_token_ids": True})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def test_text_and_token_ids_give_the_answer_of_http(server):
    (choice,) = over_http(server)
    for prompt in PROMPT, choice["prompt_token_ids"]:
        reply = server.complete(prompt)
        assert reply.output_ids == choice["token_ids"]
        assert (reply.prompt_tokens, reply.completion_tokens) == (16, 8)
        assert (reply.finish_reason, reply.WhichOneof("matched_stop")) == ("length", None)
        assert not reply.HasField("output_logprobs")
        assert not reply.HasField("input_logprobs")


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"frequency_penalty": -1.9},
        {"presence_penalty": -1.9},
        {"repetition_penalty": 0.2},
        {"seed": -5},
        {"logit_bias": {70: 9.5}},
        {"truncate_prompt_tokens": 3},
    ],
    ids=str,
)
def test_each_sampling_field_changes_the_answer_as_over_http(server, field):
    base = {"temperature": 1, "seed": 1, "max_tokens": 24}
    answer = server.complete(**base | field).output_ids
    assert answer == over_http(server, **base | field)[0]["token_ids"]
    assert answer != server.complete(**base).output_ids


def test_floats_are_read_as_they_were_written(server):
    params = worker_params(pb.SamplingParams(top_p=0.9, temperature=0.7), server.served)
    assert (params.top_p, params.temperature, params.n) == (0.9, 0.7, 1)


def test_a_stream_is_deltas_and_then_a_complete_for_each_choice(server):
    fields = {"n": 3, "temperature": 1, "seed": 4, "logprobs": 2, "prompt_logprobs": 1}
    whole = [frame.complete for frame in server.worker.Generate(request(**fields))]
    frames = list(server.worker.Generate(request(stream=True, **fields)))

    kinds = [frame.WhichOneof("response") for frame in frames]
    assert kinds == ["chunk"] * (len(frames) - 3) + ["complete"] * 3
    assert len({tuple(choice.output_ids) for choice in whole}) == 3
    for index, (choice, last) in enumerate(zip(whole, frames[-3:], strict=True)):
        chunks = [frame.chunk for frame in frames[:-3] if frame.chunk.index == index]
        assert choice.index == last.complete.index == index
        assert [token for chunk in chunks for token in chunk.token_ids] == choice.output_ids
        assert sum(chunk.completion_tokens for chunk in chunks) == 8
        scores = [score for chunk in chunks for score in chunk.output_logprobs.token_logprobs]
        assert scores == list(choice.output_logprobs.token_logprobs)
        assert chunks[0].input_logprobs == choice.input_logprobs
        assert not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])
        assert (last.complete.finish_reason, last.complete.completion_tokens) == ("length", 8)


def test_logprobs_are_those_of_http(server):
    reply = server.complete(logprobs=3, prompt_logprobs=2)
    (choice,) = over_http(server, logprobs=3, echo=True)
    output, prompt = reply.output_logprobs, reply.input_logprobs

    assert output.token_ids == reply.output_ids
    assert [top.token_ids[0] for top in output.top_logprobs] == reply.output_ids
    assert [len(top.values) for top in output.top_logprobs] == [3] * 8
    assert prompt.token_ids == choice["prompt_token_ids"]
    assert not prompt.token_logprobs[0].HasField("value")
    assert [len(top.values) for top in prompt.top_logprobs] == [0] + [2] * 15
    scores = [score.value for score in prompt.token_logprobs[1:]] + list(output.token_logprobs)
    assert scores == pytest.approx(choice["logprobs"]["token_logprobs"][1:], abs=1e-4)


def test_a_long_reply_keeps_every_logprob(server):
    reply = server.complete(logprobs=1, max_tokens=300)
    assert reply.output_logprobs.token_ids == reply.output_ids
    assert len(reply.output_logprobs.top_logprobs) == 300


def test_minus_one_asks_for_every_logprob_where_the_limit_allows(serve):
    (top,) = (
        serve(max_logprobs=VOCAB).complete(logprobs=-1, max_tokens=1).output_logprobs.top_logprobs
    )
    assert sorted(top.token_ids) == list(range(VOCAB))
    assert sum(map(math.exp, top.values)) == pytest.approx(1, abs=1e-3)


def test_a_prompt_can_be_scored_without_generating(server):
    chunk, last = server.worker.Generate(request(stream=True, max_tokens=0, prompt_logprobs=0))
    assert len(chunk.chunk.input_logprobs.token_logprobs) == 16
    assert (last.complete.completion_tokens, last.complete.finish_reason) == (0, "length")


def test_the_matched_stop_is_reported(server):
    (a,) = server.engine.tokenizer.encode("a")
    by_text = server.complete(logit_bias={a: 100}, stop=["b", "aaa"])
    assert (by_text.finish_reason, by_text.matched_stop_str) == ("stop", "aaa")
    assert by_text.output_ids == [a] * 3

    by_id = server.complete(logit_bias={a: 100}, stop_token_ids=[a])
    assert (by_id.finish_reason, by_id.matched_token_id, by_id.output_ids) == ("stop", a, [a])


def test_eos_ends_a_reply_after_min_tokens_and_comes_in_a_chunk(server):
    ending = request(stream=True, logit_bias={EOS: 100}, ignore_eos=False, min_tokens=3)
    *chunks, last = server.worker.Generate(ending)
    tokens = [token for frame in chunks for token in frame.chunk.token_ids]
    assert tokens.index(EOS) == 3 == len(tokens) - 1
    assert (last.complete.finish_reason, last.complete.WhichOneof("matched_stop")) == ("stop", None)


def test_without_max_tokens_it_runs_to_the_end_of_the_context(server):
    assert server.complete([7] * 2040, max_tokens=None).completion_tokens == 8


def test_cached_tokens_are_counted(server):
    prompt = list(range(100, 150))
    assert [server.complete(prompt).cached_tokens for _ in range(2)] == [0, 48]


TAG = {
    "type": "structural_tag",
    "structures": [{"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}],
    "triggers": ["<"],
}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json_schema": '{"enum": [12, 345]}'}, r"12|345"),
        ({"regex": r"[a-c]{3}-\d"}, r"[a-c]{3}-\d"),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, r"x[yz]"),
        ({"choice": {"choices": ["red", "blue"]}, "grammar_from_first_token": True}, "red|blue"),
        ({"json_object": True}, r"\{.*"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_constraints_hold(server, constraint, pattern):
    reply = server.complete(ignore_eos=False, **constraint)
    text = server.engine.tokenizer.decode(reply.output_ids, skip_special_tokens=True)
    assert re.fullmatch(pattern, text, re.DOTALL)


def test_a_structural_tag_takes_over_at_its_trigger(server):
    (trigger,) = server.engine.tokenizer.encode("<")
    reply = server.complete(structural_tag=json.dumps(TAG), logit_bias={trigger: 100})
    assert server.engine.tokenizer.decode(reply.output_ids) == "<f>7</f>"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request(""), "empty"),
        (request([]), "empty"),
        (pb.GenerateRequest(), "empty"),
        (request([VOCAB]), "vocabulary"),
        (request([2**32 - 1]), "vocabulary"),
        (request([5] * 2048, stream=True), "context length"),
        (request(temperature=-1), "temperature"),
        (request(temperature=math.nan), "temperature"),
        (request(top_p=math.inf), "top_p"),
        (request(logit_bias={-1: 1}), "logit_bias"),
        (request(stop_token_ids=[VOCAB]), "stop_token_ids"),
        (request(logprobs=-1), "logprobs"),
        (request(prompt_logprobs=-2), "prompt_logprobs"),
        (request(n=2**32 - 1), "--max-n"),
        (request(stop=["x"] * 65), "--max-stops"),
        (request(regex="^(ab$"), ""),
        (request(regex="(" + "鱻" * 3000), ""),
        (request(json_schema="{"), ""),
        (request(choice={}), ""),
        (request(extra={"data_parallel_rank": 1}), "data_parallel_rank"),
        (request([5], extra={"mm_inputs": {"im_token_id": 5}}), "takes no images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_an_invalid_argument(server, bad, cause):
    with fails("INVALID_ARGUMENT", cause):
        next(server.worker.Generate(bad))


def test_bytes_that_are_no_message_are_an_invalid_argument(server):
    with fails("INVALID_ARGUMENT", "EmbedRequest"):
        server.channel.unary_unary("/vllm.grpc.engine.VllmEngine/Embed")(b"\xff\xff")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"kv_transfer_params": {"remote_port": 1}}, "KV transfer"),
        ({"kv_transfer_params_json": '{"do_remote_decode": true}'}, "KV transfer"),
        ({"media_refs": {"items": [{"url": "data:image/png;base64,"}]}}, "inline"),
    ],
)
def test_what_is_not_supported_is_unimplemented(server, extra, cause):
    with fails("UNIMPLEMENTED", cause):
        next(server.worker.Generate(request(extra=extra)))


def test_profiling_is_unimplemented(server):
    with fails("UNIMPLEMENTED", "profiler"):
        server.worker.StartProfile(common_pb2.StartProfileRequest())
    with fails("UNIMPLEMENTED", "profiler"):
        server.worker.StopProfile(common_pb2.StopProfileRequest())


def test_embed_gives_the_vector_of_the_engine(server):
    reply = server.worker.Embed(pb.EmbedRequest(tokenized={"input_ids": [5, 6, 7]}))
    expected = server.http.post(
        "/v1/embeddings", json={"input": [5, 6, 7], "embed_token_ids": True}
    ).json()
    assert (reply.prompt_tokens, reply.embedding_dim) == (3, 64)
    np.testing.assert_allclose(reply.embedding, expected["data"][0]["embedding"], atol=1e-5)
    with fails("INVALID_ARGUMENT", "empty"):
        server.worker.Embed(pb.EmbedRequest())


@pytest.mark.parametrize("stream", [True, False])
def test_abort_ends_every_choice_of_the_named_request_only(server, stream):
    with server.stepping() as step:
        doomed = server.worker.Generate(request(stream=stream, request_id="a", n=2, max_tokens=50))
        step(3)
        doomed.initial_metadata()
        spared = server.worker.Generate(request(request_id="b"))
        wait_until(lambda: len(server.gateway.requests) == 2)
        server.worker.Abort(pb.AbortRequest(request_ids=["unknown", "a"]))
        ends = [frame.complete for frame in doomed if frame.HasField("complete")]

    assert [(end.index, end.finish_reason) for end in ends] == [(0, "abort"), (1, "abort")]
    assert all(1 <= end.completion_tokens <= 3 for end in ends)
    assert next(spared).complete.finish_reason == "length"
    server.wait_idle()


def test_abort_before_the_first_token(server):
    with server.stepping():
        doomed = server.worker.Generate(request(request_id="early", prompt_logprobs=1))
        wait_until(lambda: server.stats().running)
        server.worker.Abort(pb.AbortRequest(request_ids=["early"]))
        (frame,) = doomed
    assert (frame.complete.finish_reason, frame.complete.output_ids) == ("abort", [])


@pytest.mark.parametrize(("stream", "steps"), [(True, 2), (False, 2), (True, 0)])
def test_a_cancelled_call_stops_its_work(server, stream, steps):
    left = {"protocol": "grpc", "status": "499"}
    before, counted = server.stats(), server.metric("headrace_requests_total", **left)
    with server.stepping() as step:
        call = server.worker.Generate(request(stream=stream, max_tokens=500))
        wait_until(lambda: server.stats().running)
        if steps:
            step(steps)
            call.initial_metadata()
        call.cancel()
        wait_until(lambda: not server.gateway.requests)
    server.wait_idle()
    assert server.stats().generated_tokens - before.generated_tokens <= steps
    assert server.metric("headrace_requests_total", **left) == counted + 1
