"""Schemas as zod, pydantic and MCP servers write them, through the API."""

import datetime
import decimal
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.schemas import HEADER, violations
from tests.app.chatting import saying

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Give the record as JSON."}]
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
OPTIONAL = {"anyOf": [{"anyOf": [{"not": {}}, {"type": "integer"}]}, {"type": "null"}]}
UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


def record(field):
    properties = {"properties": {"field": field}, "required": ["field"]}
    return {"type": "object", **properties, "additionalProperties": False}


def as_format(schema, **strict):
    described = {"name": "x", "schema": schema, **strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def as_tool(schema, **strict):
    function = {"name": "save", "parameters": schema, **strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def chat(server, **body):
    return server.http.post(CHAT, json={"messages": ASK, "max_tokens": 4} | body)


@pytest.mark.parametrize("place", [as_format, as_tool])
@pytest.mark.parametrize(
    ("field", "passed_over"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, None),
        (OPTIONAL, None),
        ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, None),
        (UNIQUE, "uniqueItems"),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "pattern"),
    ],
)
def test_only_a_strict_schema_is_refused_for_a_keyword(tiny_server, place, field, passed_over):
    for options in ({}, {"strict": False}):
        reply = chat(tiny_server, **place(record(field), **options))
        assert (reply.status_code, reply.headers.get(HEADER)) == (200, passed_over)
    reply = chat(tiny_server, **place(record(field), strict=True))
    assert reply.status_code == (400 if passed_over else 200)
    assert HEADER not in reply.headers


def test_every_route_names_what_it_passed_over(tiny_server):
    schema = record(UNIQUE)
    text = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    forced = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}
    beside = as_tool(record({})) | {"tool_choice": "auto"} | as_format(schema)
    for path, body in [
        (CHAT, {"messages": ASK, "max_tokens": 2, "stream": True, **as_format(schema)}),
        (CHAT, {"messages": ASK, "max_tokens": 2, **beside}),
        ("/v1/completions", {"prompt": "x", "max_tokens": 2, **as_format(schema)}),
        ("/v1/responses", {"input": "x", "max_output_tokens": 16, "text": text}),
        ("/v1/messages", {"messages": ASK, "max_tokens": 2, **forced}),
    ]:
        assert tiny_server.http.post(path, json=body).headers[HEADER] == "uniqueItems", path
    assert chat(tiny_server, structured_outputs={"json": schema}).status_code == 400


def test_a_field_with_an_impossible_branch_keeps_its_type_in_a_forced_tool(tiny_server):
    quote = tiny_server.engine.tokenizer.encode('"', add_special_tokens=False)[0]
    body = as_tool(record(OPTIONAL)) | {"n": 8, "seed": 0, "max_tokens": 120}
    reply = chat(tiny_server, **body, parallel_tool_calls=False, logit_bias={quote: 100})
    calls = [
        choice["message"]["tool_calls"][0]["function"]["arguments"]
        for choice in reply.json()["choices"]
        if choice["finish_reason"] != "length"
    ]
    assert calls
    assert not any(violations(call, record(OPTIONAL), set()) for call in calls)


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: list[int]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    lives: list[int]


class Everyday(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: dict[Colour, int]
    id: pydantic.UUID4 | uuid.UUID
    site: pydantic.HttpUrl
    address: pydantic.IPvAnyAddress
    file: pathlib.Path
    secret: pydantic.SecretStr
    data: bytes
    when: tuple[datetime.datetime, datetime.timedelta]


class Priced(Everyday):
    tags: set[str]
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]


def test_pydantics_everyday_types_are_served(tiny_server):
    assert chat(tiny_server, **as_tool(Everyday.model_json_schema(), strict=True)).is_success
    reply = chat(tiny_server, **as_format(Priced.model_json_schema()))
    assert set(reply.headers[HEADER].split(", ")) - {"pattern"} == {"uniqueItems"}


def test_a_prefill_is_the_start_of_the_json(tiny_server):
    messages = [*ASK, {"role": "assistant", "content": '{"field":'}]
    body = {"messages": messages, "continue_final_message": True, "echo": True, "max_tokens": 80}
    (choice,) = chat(tiny_server, **body, **as_format(record({"enum": ["Dover"]}))).json()[
        "choices"
    ]
    assert json.loads(choice["message"]["content"]) == {"field": "Dover"}


WIDE = {f"field_{i}": {"type": "string"} for i in range(500)}
WORDS = {"type": "string", "pattern": r"^(\w+[ ,.]*){5,100}$", "minLength": 20, "maxLength": 500}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "object", "properties": WIDE}, {"field_0": "a", "field_499": "b"}),
        (record(WORDS), {"field": "The mill wheel turns, and turns again."}),
    ],
    ids=["500 optional properties", "a counted pattern with lengths"],
)
def test_a_demanding_schema_does_not_fail_in_mid_reply(smol_server, schema, said):
    with saying(smol_server, json.dumps(said)):
        reply = chat(smol_server, **as_format(schema, strict=True), max_tokens=60)
    assert json.loads(reply.json()["choices"][0]["message"]["content"]) == said


def test_a_limit_met_in_mid_reply_is_the_requests_own_fault(tiny_server):
    reply = chat(tiny_server, structured_outputs={"regex": "[ab][cd]e{40000}"}, max_tokens=8)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")
