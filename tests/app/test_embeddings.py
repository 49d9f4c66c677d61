"""/v1/embeddings through the OpenAI SDK, on a tiny random BERT."""

import base64
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from openai.types import CreateEmbeddingResponse
from tokenizers import Tokenizer, processors

from tests.app.live import LiveServer
from tests.models.test_embeddings import save_encoder, unit_mean

CONTEXT = 128
OWN_IDS = {"embed_token_ids": True}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model, path = save_encoder(folder), str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    tokenizer.save(path)
    return folder, model


@pytest.fixture(scope="module")
def server(bert):
    with LiveServer(
        str(bert[0]), served_model_name="bert", dtype="float32", max_prompts=64
    ) as live:
        yield live


def vectors(server, given, **fields):
    reply = server.client.embeddings.create(model="bert", input=given, extra_body=fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def test_texts_and_ids_in_each_shape_match_transformers(server, bert):
    texts = ["a cat", "鱻 and a much longer text than the first"]
    ids = [server.engine.tokenizer.encode(text) for text in texts]
    with torch.no_grad():
        wanted = [unit_mean(bert[1](torch.tensor([i])).last_hidden_state[0]) for i in ids]
    for given, count in ((texts, 2), (ids, 2), (texts[0], 1), (ids[0], 1)):
        np.testing.assert_allclose(
            vectors(server, given, **OWN_IDS), np.stack(wanted[:count]), atol=1e-4
        )


def test_ids_are_refused_unless_someone_says_that_they_are_this_models(server, monkeypatch):
    langchains = {"input": [[64, 85]], "model": "bert", "encoding_format": "base64"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        server.client.embeddings.create(**langchains)
    monkeypatch.setattr(server.served, "settings", replace(server.settings, embed_token_ids=True))
    assert server.client.embeddings.create(**langchains).data


def test_floats_and_base64_hold_the_same_numbers(server):
    reply = server.http.post("/v1/embeddings", json={"input": "four", "user": "u"})
    floats = CreateEmbeddingResponse.model_validate(reply.json(), strict=True)
    assert (floats.model, floats.usage.prompt_tokens, floats.usage.total_tokens) == ("bert", 6, 6)
    coded = server.client.embeddings.create(model="bert", input="four", encoding_format="base64")
    decoded = np.frombuffer(base64.b64decode(coded.data[0].embedding), "<f4")
    np.testing.assert_array_equal(decoded, np.float32(floats.data[0].embedding))


def test_dimensions_keeps_the_leading_ones_at_unit_length(server):
    (whole,), (short,) = vectors(server, "text"), vectors(server, "text", dimensions=10)
    np.testing.assert_allclose(short, whole[:10] / np.linalg.norm(whole[:10]), atol=1e-6)


def test_more_inputs_than_run_at_once_come_back_in_order(server):
    texts = [f"text {'x' * n}" for n in range(50)]
    together = vectors(server, texts)
    for index in (0, 31, 32, 49):
        np.testing.assert_allclose(together[index], vectors(server, texts[index])[0], atol=1e-4)


@pytest.mark.parametrize(("asked", "kept"), [(12, 10), (-1, CONTEXT - 2)])
def test_truncation_keeps_the_start_and_both_markers(server, asked, kept):
    text = "".join(map(str, range(200)))
    cut = vectors(server, text, truncate_prompt_tokens=asked)
    np.testing.assert_array_equal(cut, vectors(server, text[:kept]))


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "input", "required"),
        ({"input": ""}, "input", "must not be empty"),
        ({"input": []}, "input", "must not be empty"),
        ({"input": ["a", ""]}, "input", "must not be empty"),
        ({"input": [[5], []]}, "input", "must not be empty"),
        ({"input": [5, -1]} | OWN_IDS, "input", "outside the vocabulary"),
        ({"input": [[2**62]]} | OWN_IDS, "input", "outside the vocabulary"),
        ({"input": "x" * CONTEXT}, "input", f"maximum context length is {CONTEXT}"),
        ({"input": ["a"] * 65}, "input", "--max-prompts"),
        ({"input": "a", "dimensions": 0}, "dimensions", "greater than or equal to 1"),
        ({"input": "a", "dimensions": 65}, "dimensions", "at most 64"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "must not be 0"),
        ({"input": "a", "normalize": False}, "normalize", "not supported"),
    ],
)
def test_bad_requests(server, body, param, cause):
    reply = server.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]


def test_another_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="text-embedding-3-small", input="a")


def test_an_encoder_does_not_generate(server):
    with pytest.raises(openai.BadRequestError, match="is an encoder"):
        server.client.completions.create(model="bert", prompt="a")
    with pytest.raises(openai.BadRequestError, match="is an encoder"):
        server.client.chat.completions.create(
            model="bert", messages=[{"role": "user", "content": "a"}], stream=True
        )


def test_a_decoder_embeds_under_the_same_admission(serve):
    server = serve(max_num_seqs=1, max_queued_requests=0)
    (item,) = server.client.embeddings.create(model=server.model, input="text").data
    assert np.linalg.norm(item.embedding) == pytest.approx(1)
    busy = {"prompt": "a", "max_tokens": 2000, "n": 8, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=busy) as running:
        assert running.status_code == 200
        refused = server.http.post("/v1/embeddings", json={"input": "text"})
    assert refused.status_code == 503
    assert int(refused.headers["retry-after"]) >= 1
