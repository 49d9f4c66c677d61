"""An image in a tool's result reaches the model through each of the three APIs."""

import base64

import pytest

from tests.app.live import LiveServer
from tests.models.image_models import save_family
from tests.models.pictures import file_of, noise

ASK = {"role": "user", "content": "Take a screenshot."}
SCHEMA = {"type": "object", "properties": {}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LiveServer(str(save_family(tmp_path_factory.mktemp("qwen"), "qwen3_5").folder)) as live:
        yield live


def chat(data):
    call = {"id": "c", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [image]}
    return "/v1/chat/completions", {
        "messages": [ASK, {"role": "assistant", "tool_calls": [call]}, result],
        "tools": [{"type": "function", "function": {"name": "shoot", "parameters": SCHEMA}}],
        "max_tokens": 1,
    }


def responses(data):
    call = {"type": "function_call", "call_id": "c", "name": "shoot", "arguments": "{}"}
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    return "/v1/responses", {
        "input": [ASK, call, {"type": "function_call_output", "call_id": "c", "output": [image]}],
        "tools": [{"type": "function", "name": "shoot", "parameters": SCHEMA}],
        "max_output_tokens": 16,
        "store": False,
    }


def messages(data):
    call = {"type": "tool_use", "id": "c", "name": "shoot", "input": {}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return "/v1/messages", {
        "messages": [ASK, *turns],
        "tools": [{"name": "shoot", "input_schema": SCHEMA}],
        "max_tokens": 1,
    }


@pytest.mark.parametrize("api", [chat, responses, messages])
def test_an_image_in_a_result_keeps_its_own_size(server, api, monkeypatch):
    seen, submit = [], server.engine.submit
    monkeypatch.setattr(
        server.engine, "submit", lambda p, *rest: seen.extend(p) or submit(p, *rest)
    )
    picture = noise(0, 56, 24)
    path, body = api(base64.b64encode(file_of(picture)).decode())
    reply = server.http.post(path, json=body | {"model": server.model})
    assert reply.status_code == 200, reply.text
    (image,) = seen[0].images
    assert (image.length, image.columns) == (21, 7)
    assert image.pixels.tobytes() == picture.tobytes()
