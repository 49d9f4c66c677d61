"""Models, the tokenizer's routes, and errors that belong to no route."""

import openai
import pytest
from openai.types import Model

from tests.app.chatting import ASK, prompt_ids
from tests.app.completing import COMPLETIONS, complete, error_of, post
from tests.tiny import CHAT_TEMPLATE, VOCAB


def test_the_served_model_is_listed_under_its_name(serve):
    server = serve(served_model_name="acme/tiny", max_model_len=100)
    (card,) = server.http.get("/v1/models").json()["data"]
    assert Model.model_validate(card, strict=True).id == "acme/tiny"
    assert server.client.models.retrieve("acme/tiny").max_model_len == 100
    assert complete(server, model="acme/tiny")["model"] == complete(server)["model"] == "acme/tiny"


def test_a_wrong_model_is_a_404_everywhere(tiny_server):
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        tiny_server.client.models.retrieve("other")
    body = {"model": "other", "prompt": "a", "tokens": [5]}
    for path in (COMPLETIONS, "/tokenize", "/detokenize"):
        error = error_of(tiny_server.http.post(path, json=body), 404)
        assert (error["param"], error["code"]) == ("model", "model_not_found")


def test_text_goes_to_tokens_and_back(smol_server):
    text = "Hello, 🦩!<|im_end|>"
    body = {"prompt": text, "return_token_strs": True}
    reply = smol_server.http.post("/tokenize", json=body).json()
    assert reply["tokens"] == smol_server.engine.tokenizer.pretrained.encode(text)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert (reply["token_strs"][0], reply["token_strs"][-1]) == ("Hello", "<|im_end|>")
    back = smol_server.http.post("/detokenize", json={"tokens": reply["tokens"]})
    assert back.json() == {"prompt": text}


@pytest.mark.parametrize("length", [0, 5000])
def test_tokenizing_is_not_bound_by_the_context(tiny_server, length):
    tokens = tiny_server.http.post("/tokenize", json={"prompt": "a" * length}).json()["tokens"]
    assert len(tokens) == length
    back = tiny_server.http.post("/detokenize", json={"tokens": tokens})
    assert back.json() == {"prompt": "a" * length}


def test_messages_are_tokenized_as_chat_would(tiny_server):
    reply = tiny_server.http.post("/tokenize", json={"messages": ASK})
    assert reply.json()["tokens"] == prompt_ids(tiny_server)


def test_a_tokenizers_bos_is_added_to_text_only_and_can_be_left_out(serve):
    from tokenizers.processors import TemplateProcessing

    server = serve()
    bos = TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    server.engine.tokenizer.backend.post_processor = bos
    for body, count in (({}, 1), ({"add_special_tokens": False}, 0)):
        tokens = server.http.post("/tokenize", json={"prompt": "Once"} | body).json()["tokens"]
        assert tokens.count(1) == count
        assert complete(server, **body)["usage"]["prompt_tokens"] == len(tokens)
    assert complete(server, prompt=[5, 6])["usage"]["prompt_tokens"] == 2
    (echoed,) = complete(server, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("Once", [0, 0, 1, 2, 3])


def test_tokenizer_info(tiny_server):
    info = tiny_server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["unk_token"]) == ("<|im_end|>", None)
    assert (info["chat_template"], info["model_max_length"]) == (CHAT_TEMPLATE, 2048)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": ASK}, "prompt"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [5, VOCAB]}, "tokens"),
        ("/detokenize", {"tokens": [5, "6"]}, "tokens[1]"),
    ],
)
def test_bad_tokenizer_requests(tiny_server, path, body, param):
    assert error_of(tiny_server.http.post(path, json=body), 400)["param"] == param


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "JSON object"),
        (b"null", "JSON object"),
        (b"[1]", "JSON object"),
        (b'"text"', "JSON object"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_body_that_is_no_json_object_is_a_400(tiny_server, content, cause):
    assert cause in error_of(tiny_server.http.post(COMPLETIONS, content=content), 400)["message"]


def test_unknown_paths_and_methods_get_errors_in_the_protocols_shape(tiny_server):
    assert "/v1/nothing" in error_of(tiny_server.http.get("/v1/nothing"), 404)["message"]
    wrong = tiny_server.http.get(COMPLETIONS)
    assert error_of(wrong, 405)
    assert wrong.headers["allow"] == "POST"
    assert tiny_server.http.get("/v1/messages").json()["type"] == "error"


def test_an_error_that_quotes_the_request_stays_short(tiny_server):
    assert len(error_of(post(tiny_server, model="m" * 100_000), 404)["message"]) <= 2000
