"""Strict readers of /v1/completions, and requests that are sent now and read later."""

import contextlib
import copy
import http.client
import json

from openai.types import Completion

from tests.app.live import wait_until

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Once", "max_tokens": 4, "ignore_eos": True, "seed": 1}
SCORE_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def validated(reply, *, streamed=False):
    """The SDK's type lacks the two nulls that OpenAI sends too: they alone are let through."""
    checked = copy.deepcopy(reply)
    for choice in checked["choices"]:
        if streamed and choice["finish_reason"] is None:
            choice["finish_reason"] = "length"
        for name in ("token_logprobs", "top_logprobs"):
            if choice["logprobs"] and choice["logprobs"][name][:1] == [None]:
                del choice["logprobs"][name][0]
    Completion.model_validate_json(json.dumps(checked, allow_nan=False), strict=True)
    return reply


def post(server, headers=None, **body):
    return server.http.post(COMPLETIONS, json=SHORT | body, headers=headers)


def complete(server, headers=None, **body):
    reply = post(server, headers, **body)
    assert reply.status_code == 200, reply.text
    return validated(reply.json())


def chunks(server, **body):
    *events, done = server.events(COMPLETIONS, SHORT | body)
    assert done == "[DONE]"
    assert len({event["id"] for event in events}) == 1
    return [validated(event, streamed=True) for event in events]


def both_ways(server, **body):
    """The choices, after checking that the stream adds up to them."""
    whole, streamed = complete(server, **body)["choices"], {}
    for piece in (choice for chunk in chunks(server, **body) for choice in chunk["choices"]):
        if (sum_ := streamed.setdefault(piece["index"], piece)) is piece:
            continue
        assert sum_["finish_reason"] is None
        for name in SCORE_LISTS if piece["logprobs"] else ():
            piece["logprobs"][name][:0] = sum_["logprobs"][name]
        sum_ |= piece | {n: sum_[n] + piece[n] for n in ("text", "token_ids") if n in piece}
    assert streamed == dict(enumerate(whole))
    return whole


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/json"
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Pending:
    """A request on a connection of its own, whose reply is read only when asked for."""

    def __init__(self, server, headers=None, **body):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        self.connection.request("POST", COMPLETIONS, json.dumps(SHORT | body), headers or {})

    def finish(self):
        with contextlib.closing(self.connection):
            reply = self.connection.getresponse()
            return reply.status, reply.read().decode()

    def leave(self):
        self.connection.close()


def accepted(server, headers=None, **body):
    """A `Pending` request that the engine has taken. The model must be held."""

    def sequences():
        stats = server.stats()
        return stats.running + stats.waiting

    before, pending = sequences(), Pending(server, headers, **body)
    wait_until(lambda: sequences() > before)
    return pending


@contextlib.contextmanager
def held(model):
    """No step of the Ledger ends within the block."""
    model.gate.clear()
    try:
        yield
    finally:
        model.gate.set()
