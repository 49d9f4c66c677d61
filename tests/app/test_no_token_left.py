"""Fields that together rule out every token are the request's fault, and stop nobody else."""

import pytest

from tests.tiny import VOCAB

PATH = "/v1/completions"


@pytest.fixture
def dead_ends(tiny_server):
    a, b = tiny_server.engine.tokenizer.encode("ab", add_special_tokens=False)
    return [
        {"allowed_token_ids": [a], "bad_words": ["a"]},
        {"allowed_token_ids": [b], "structured_outputs": {"regex": "a+"}},
        {"bad_words": ["a"], "structured_outputs": {"choice": ["a"]}},
        {"stop_token_ids": [*range(VOCAB)], "min_tokens": 2},
        # These come to it only at their second token.
        {"allowed_token_ids": [a], "bad_words": ["aa"]},
        {"allowed_token_ids": [a], "structured_outputs": {"regex": "ab"}},
        {"bad_words": ["ab"], "structured_outputs": {"regex": "ab"}},
    ]


@pytest.mark.parametrize("search", [{}, {"n": 3}, {"n": 2, "use_beam_search": True}], ids=str)
def test_it_is_a_400_that_names_the_field(tiny_server, dead_ends, search):
    usual = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "temperature": 0}
    with tiny_server.http.stream("POST", PATH, json=usual | {"stream": True}) as other:
        for fields in dead_ends:
            reply = tiny_server.http.post(PATH, json={"prompt": "Hi", **fields, **search})
            assert reply.status_code == 400, fields
            assert reply.json()["error"]["param"] == next(iter(fields))
        assert b'"finish_reason":"length"' in other.read()


def test_a_stream_that_cannot_begin_is_refused_before_its_headers(tiny_server, dead_ends):
    for fields in dead_ends[:4]:
        body = {"prompt": "Hi", "stream": True, **fields}
        assert tiny_server.http.post(PATH, json=body).status_code == 400
