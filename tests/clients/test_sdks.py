"""Clients that only this suite's environment has are imported inside their tests."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

pytestmark = pytest.mark.clients

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]


class Place(pydantic.BaseModel):
    """A city."""

    city: Literal["Paris", "Rome"]


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_openai_chat_helpers(client, model):
    asked = {"model": model, "messages": ASK, "temperature": 0, "max_completion_tokens": 80}
    chat = client.chat.completions
    assert chat.parse(**asked, response_format=Place).choices[0].message.parsed.city == "Paris"
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**asked | {"max_completion_tokens": 2}, response_format=Place)
    with chat.stream(**asked, logprobs=True, stream_options={"include_usage": True}) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        (choice,) = stream.get_final_completion().choices
    assert "Paris" in text
    assert "".join(entry.token for entry in choice.logprobs.content) == text

    tools = [openai.pydantic_function_tool(Place)]
    with chat.stream(**asked, tools=tools, tool_choice="required") as stream:
        called = stream.get_final_completion().choices[0].message
    assert isinstance(called.tool_calls[0].function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "It is Paris."}
    later = asked | {"messages": [*ASK, called, result]}
    assert chat.create(**later, tools=tools, tool_choice="none").choices[0].message.content


def test_openai_responses_helpers(client, model):
    asked = {"model": model, "input": QUESTION, "temperature": 0}
    assert client.responses.parse(**asked, text_format=Place).output_parsed.city == "Paris"
    with client.responses.stream(**asked) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        first = stream.get_final_response()
    assert "Paris" in text
    assert first.output_text == text
    with client.responses.stream(**asked, previous_response_id=first.id, text_format=Place) as more:
        second = more.get_final_response()
    assert isinstance(second.output_parsed, Place)
    assert second.usage.input_tokens > first.usage.total_tokens


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(url, model, responses):
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(
        base_url=f"{url}/v1",
        api_key="none",
        model=model,
        temperature=0,
        max_tokens=80,
        use_responses_api=responses,
    )
    assert "Paris" in "".join(chunk.text for chunk in llm.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        assert isinstance(llm.with_structured_output(Place, method=method).invoke(QUESTION), Place)
    first, *rest = llm.bind_tools([Place], tool_choice="any").stream(QUESTION)
    called = sum(rest, first)
    Place(**called.tool_calls[0]["args"])
    result = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "Paris"}
    assert llm.invoke([*ASK, called, result]).text


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_openai_agents(url, model, api, streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    # A model this small repeats its call for as long as the tool is on offer.
    @agents.function_tool(is_enabled=lambda *_: not asked)
    def capital(country: Literal["France", "Italy"]) -> str:
        """The capital of a country."""
        asked.append(country)
        return '{"city": "Paris"}'

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        agent = agents.Agent(
            name="guide",
            instructions="Be brief.",
            model=getattr(agents, api)(model, client),
            model_settings=agents.ModelSettings(temperature=0, tool_choice="required"),
            tools=[capital],
            output_type=Place,
        )
        if streamed:
            run = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in run.stream_events()]
        else:
            run = await agents.Runner.run(agent, QUESTION)
    assert asked
    assert run.final_output == Place(city="Paris")


def test_anthropic(url, model):
    messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
    asked = {"model": model, "messages": ASK, "max_tokens": 80, "extra_body": {"temperature": 0}}
    with messages.stream(**asked) as stream:
        assert "Paris" in "".join(stream.text_stream)
        used = stream.get_final_message().usage.input_tokens
    assert messages.count_tokens(model=model, messages=ASK).input_tokens == used
    assert isinstance(messages.parse(**asked, output_format=Place).parsed_output, Place)

    tools = [{"name": "place", "input_schema": Place.model_json_schema()}]
    with messages.stream(**asked, tools=tools, tool_choice={"type": "any"}) as stream:
        called = stream.get_final_message()
    Place(**called.content[0].input)
    result = {"type": "tool_result", "tool_use_id": called.content[0].id, "content": "Paris"}
    turns = [
        {"role": "assistant", "content": called.content},
        {"role": "user", "content": [result]},
    ]
    assert messages.create(**asked | {"messages": ASK + turns}, tools=tools).content
