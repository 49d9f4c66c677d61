"""A published model calls a tool of its own accord."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.chatting import ASK, CHAT, prompt_text, tools
from tests.app.live import LiveServer
from tests.schemas import record

WEATHER = {"name": "weather", "description": "Gets the weather in a city."}
WEATHER |= {"parameters": record(city={"type": "string"})}


def test_a_template_that_shows_tools_but_not_calls_keeps_its_own_words(serve):
    template = """{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}
    {% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"""
    function = {"name": "weather", "arguments": '{"city": "Rome"}'}
    messages = [
        *ASK,
        {
            "role": "assistant",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    text = prompt_text(serve(chat_template=template), messages=messages, tools=tools(WEATHER))
    assert text.startswith("Use <tool_call> for")
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}' in text
    assert "Rain" in text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smollm3_with_and_without_thinking():
    def ask(thinking):
        body = {
            "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
            "tools": tools(WEATHER),
            "temperature": 0,
            "max_tokens": 300,
            "chat_template_kwargs": {"enable_thinking": thinking},
        }
        return server.http.post(CHAT, json=body, timeout=800).json()["choices"][0]["message"]

    flags = {"quantization": "int8", "kv_cache_tokens": 2048, "max_wait": 600}
    with LiveServer("HuggingFaceTB/SmolLM3-3B", **flags) as server, ThreadPoolExecutor() as pool:
        direct, thoughtful = pool.map(ask, [False, True])
    for message in (direct, thoughtful):
        (call,) = [call["function"] for call in message["tool_calls"]]
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})
    assert thoughtful["reasoning_content"]
    assert not direct.get("reasoning_content")
