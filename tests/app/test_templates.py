"""A conversation is adapted to its template's habits, and nothing of it is lost."""

import cProfile
import json
import pstats
import random
import re

import pytest

from headrace.app.chat.conversation import Conversation, Message, Tool, ToolCall
from headrace.app.chat.templates import ChatTemplate
from headrace.app.openai.responses.items import messages_of
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.engine.errors import InvalidRequestError
from tests.app import habits
from tests.app.chatting import CITY, HERMES_TEMPLATE, LLAMA3_TEMPLATE
from tests.tiny import CHAT_TEMPLATE

NAMES = ["ALTERNATING", "LAST_SYSTEM", "FIRST_SYSTEM", "NEMO", "LAST_MESSAGE", "QWEN3_CODER"]
NAMES += ["SHORT_IDS", "TOLD"]
TEMPLATES = {name: getattr(habits, name) for name in NAMES} | {"LLAMA3": LLAMA3_TEMPLATE}
TOOLS = [Tool("weather", "The forecast.", CITY)]
MARKUP = {"im_start", "im_end", "system", "user", "assistant", "tool_response", "INST"}
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def conversation(shape, **fields):
    """A letter for each message: those of ROLES, c for a call, and b for text beside a call."""
    messages, texts = [], []
    for at, letter in enumerate(shape):
        said = [] if letter == "c" else [f"said-{at}."]
        passed = [f"passed-{at}."] if letter in "bc" else []
        calls = [ToolCall("call", "weather", json.dumps({"city": text})) for text in passed]
        call_id = "call" if letter == "t" else None
        messages.append(Message(ROLES.get(letter, "assistant"), said, calls, call_id=call_id))
        texts += said + passed
    return Conversation(messages=messages, **fields), texts


@pytest.fixture
def write(tiny_server):
    tokenizer = tiny_server.engine.tokenizer

    def with_template(source):
        template = ChatTemplate(tokenizer, source)
        return lambda given: tokenizer.decode(template.render(given).token_ids)

    return with_template


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_and_no_tool_is_lost(write, name):
    render, generator = write(TEMPLATES[name]), random.Random(0)
    shapes = ["uu", "ssu", "sau", "uctu", "sus", "suct", "subtau", "s", "suasua"]
    turns = ["s", "u", "u", "a", "ct", "bt", "cctt"]
    shapes += ["".join(generator.choices(turns, k=generator.randint(1, 6))) for _ in range(60)]
    for shape in shapes:
        for tools in ([], TOOLS):
            given, texts = conversation(shape, tools=tools)
            text = render(given)
            assert [text.count(said) for said in texts] == [1] * len(texts), shape
            assert ("The forecast." in text) == bool(tools), shape


def test_a_conversation_is_changed_no_more_than_it_must_be(write):
    assert write(CHAT_TEMPLATE)(conversation("ssuus")[0]).count("<|im_end|>") == 5
    for shape in ("suct", "uctu", "sus"):
        text = write(habits.NEMO)(conversation(shape, tools=TOOLS)[0])
        assert "[AVAILABLE_TOOLS]" in text
        assert ("[TOOL_RESULTS]" in text) == ("t" in shape)
    text = write(habits.FIRST_SYSTEM)(conversation("suasu")[0])
    assert text.startswith("<|im_start|>system\nsaid-0.<|im_end|>")
    assert "user\nsaid-3.\n\nsaid-4.<|im_end|>" in text


@pytest.mark.parametrize("name", ["FIRST_SYSTEM", "ALTERNATING", "NEMO", "SHORT_IDS"])
def test_no_word_is_put_in_the_assistants_mouth(write, name):
    for shape in ("uctu", "ssuctu", "suctsu", "subtubtau"):
        text = write(TEMPLATES[name])(conversation(shape, tools=TOOLS)[0])
        after_result = re.split(r"said-\d+\.", text)[shape.replace("c", "").index("t") + 1]
        assert set(re.findall(r"\w+", after_result)) <= MARKUP, shape


def test_a_second_system_message_changes_no_other_turn(write):
    strict = "{% for m in messages[1:] %}{{ raise_exception('late') if m.role == 'system' }}"
    render = write(strict + "{% endfor %}" + habits.QWEN3_CODER)
    text = render(conversation("ssuctuu", tools=TOOLS)[0])
    roles = re.findall(r"<\|im_start\|>(\w+)", text)
    assert roles == ["system", "user", "assistant", "tool", "user", "user", "assistant"]


def test_text_that_a_template_would_drop_stands_before_its_call(write):
    text = write(habits.SHORT_IDS)(conversation("ubta", tools=TOOLS)[0])
    assert "<|im_end|>said-1.[DO]weather[ID]" in text


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("NAMED_IDS", "<think>Hm.</think><|all|><|one|>functions.weather:0<|with|>"),
        ("BRACES", "<|aside>note\nHm.<aside|><|use>"),
        ("THOUGHT_PARTS", "[MUSE]Hm.[/MUSE][TOOL_CALLS]"),
        ("TOLD", "<think>\nHm.\n</think>\n<|tool_call|>["),
    ],
)
def test_reasoning_goes_back_where_the_template_looks_for_it(write, name, shown):
    step = Message("assistant", calls=[ToolCall("a", "weather", "{}")], reasoning="Hm.")
    messages = [Message("user", ["a"]), step, Message("tool", ["Wet."], call_id="a")]
    text = write(getattr(habits, name))(Conversation(messages=messages, tools=TOOLS))
    assert shown in text
    assert "<|im_start|>tool\nWet." in text


def test_a_lost_message_is_noticed_even_if_another_says_the_same(write):
    same = [Message(role, ["Same."]) for role in ("system", "user", "system")]
    assert write(habits.FIRST_SYSTEM)(Conversation(messages=same)).count("Same.") == 3


def test_a_call_that_was_cut_short_can_be_replayed(write):
    cut = Message("assistant", calls=[ToolCall("a", "weather", '{"city": "Par')])
    given = Conversation(messages=[Message("user", ["a"]), cut], tools=TOOLS)
    assert "Par" in write(habits.QWEN3_CODER)(given)


def test_a_template_that_shows_no_message_is_refused(write):
    with pytest.raises(InvalidRequestError, match="leaves out"):
        write("{{ messages | length }}")(conversation("u")[0])


def test_the_generic_tool_prompt_has_no_example_values(write):
    text = write(CHAT_TEMPLATE)(conversation("u", tools=TOOLS)[0])
    usage = text.partition("</tools>")[2].partition("<|im_end|>")[0]
    assert usage.split('"')[1::2] == ["name", "arguments"]
    assert "{" not in usage


@pytest.mark.parametrize("source", [CHAT_TEMPLATE, HERMES_TEMPLATE], ids=["generic", "native"])
def test_ten_thousand_results_take_linear_work(tiny_server, source):
    template = ChatTemplate(tiny_server.engine.tokenizer, source)
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "fine"}

    def function_calls(count):  # counted, not timed; benchmarks/isolation.py times such a request
        request = ResponsesRequest(input=[call] * count + [result] * count)
        with cProfile.Profile() as profile:
            messages = messages_of(request.items(), {}.__getitem__)
            rendered = template.render(request.conversation(messages, []))
        assert tiny_server.engine.tokenizer.decode(rendered.token_ids).count("fine") == count
        return pstats.Stats(profile).total_calls

    assert function_calls(10_000) < 11 * function_calls(1000)
