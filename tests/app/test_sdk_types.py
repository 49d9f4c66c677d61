"""Walks the installed SDKs' request types, so that a new SDK shows what is new in it."""

import collections.abc
import json
import os
import re
import types
import typing

import pydantic
import pytest
import typing_extensions
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as Beta
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.embedding_create_params import EmbeddingCreateParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from headrace.app.anthropic.request import MessagesRequest
from headrace.app.chat.conversation import Message
from headrace.app.openai.chat_request import ChatRequest
from headrace.app.openai.completions import CompletionRequest
from headrace.app.openai.embeddings import EmbeddingRequest
from headrace.app.openai.responses.items import messages_of
from headrace.app.openai.responses.listing import listed
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.tools import own_tools
from headrace.engine.errors import InvalidRequestError

# Fields that cannot change the answer, or only ask for less work than is done.
IGNORED = {
    "access_programs",
    "background_options",
    "betas",
    "billing_policy",
    "context_management",
    "diagnostics",
    "fallback_credit_token",
    "fallbacks",
    "image",
    "inference_geo",
    "max_tool_calls",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "resumption",
    "safety_identifier",
    "server_timeout_minutes",
    "service_tier",
    "speed",
    "storage_routing",
    "store",
    "truncation",
    "user",
    "user_profile_id",
    "workspace_id",
}
# What cannot be served, and then what is wrong with a sample that the types allow.
REASONS = re.compile(
    r"is not supported( by this server)?: \w|cannot read .*; send text|runs no hosted tools"
    r"|not among the tools|no tools that the client runs|belongs in an assistant message"
    r"|needs (the field (image_url|output)|logprobs|json_schema.schema)|at least one message"
)
LEAVES = {str: "1", int: 1, float: 1.0, bool: True}


def samples(kind, seen):
    """The least value of a type, then one for each field, alternative and literal within it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        fields = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {n: f for n, f in fields.items() if typing.get_origin(f) is typing.Required}
        least = {name: next(samples(field, {None})) for name, field in required.items()}
        yield least
        if kind not in seen and None not in seen:
            seen.add(kind)
            for name, field in fields.items():
                yield from (least | {name: value} for value in samples(field, seen))
    elif origin is typing.Literal:
        yield from arguments
    elif origin in (typing.Required, typing.NotRequired, typing.Annotated):
        yield from samples(arguments[0], seen)
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            yield from () if option is type(None) else samples(option, seen)
    elif (origin or kind) in (typing.IO, os.PathLike):  # the SDK sends the file as base64
        yield "1"
    elif origin in (dict, collections.abc.Mapping):
        yield {}
    elif origin is not None:
        yield from ([item] for item in samples(arguments[0], seen))
    elif not (isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)):  # replies, replayed
        yield LEAVES.get(kind, {})


def translate(request):
    if isinstance(request, ResponsesRequest):
        messages = messages_of(request.items(), lambda _: Message("assistant", ["a"]))
        listed(item.given for item in request.items() if item.type != "item_reference")
        request.conversation(
            [Message("user", ["a"]), *messages], own_tools(request.brought_tools())
        )
    elif hasattr(request, "conversation"):
        request.conversation()
    if hasattr(request, "to_params"):
        request.to_params()


def fault(schema, body):
    """None if it is served, or refused for a stated reason."""
    if '"tools": [{}]' in json.dumps(body.get("tool_choice")):  # the SDK leaves these untyped
        return None
    try:
        translate(schema.model_validate(body))
    except InvalidRequestError as error:
        messages = [str(error)]
    except pydantic.ValidationError as error:
        messages = [problem["msg"] for problem in error.errors()]
    else:
        return None
    return None if any(map(REASONS.search, messages)) else f"{body}: {messages[-1]}"


@pytest.mark.parametrize(
    ("kind", "schema", "fewest"),
    [
        (Chat, ChatRequest, 150),
        (Completion, CompletionRequest, 20),
        (EmbeddingCreateParams, EmbeddingRequest, 10),
        (ResponseCreateParamsStreaming, ResponsesRequest, 1000),
        (MessageCreateParamsStreaming, MessagesRequest, 400),
        (Beta, MessagesRequest, 400),
    ],
)
def test_all_that_an_sdk_allows_is_served_or_refused_for_a_reason(kind, schema, fewest):
    known = {field.alias for field in schema.model_fields.values()}
    known |= schema.model_fields.keys() | schema.unhonoured.keys() | IGNORED
    assert typing_extensions.get_type_hints(kind).keys() - known == set()
    bodies = list(samples(kind, set()))
    assert len(bodies) >= fewest
    faults = [found for body in bodies if (found := fault(schema, body))]
    assert not faults, "\n".join(faults[:12])
