"""The Python API, as a program uses it."""

import asyncio
import json
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel

from headrace import (
    ChatChoice,
    ChatResult,
    Engine,
    GenerationError,
    Grammar,
    InvalidRequestError,
    SamplingParams,
)
from tests.app.live import LiveServer, wait_until
from tests.engine.ledger import Ledger
from tests.tiny import SMOL

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=400, ignore_eos=True)
ASK = [{"role": "user", "content": "Hello"}]


class Answer(BaseModel, extra="forbid"):  # so that every reply ends, whatever the seed
    colour: Literal["red", "blue"]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, kv_cache_tokens=8192) as engine:
        yield engine


def test_threads_and_event_loops_share_one_batch(tiny_llama):
    model = Ledger(tiny_llama)
    engine = Engine(model, block_size=2, kv_cache_tokens=4096)
    prompts = [[10 + i] * 5 for i in range(8)]
    expected = [result.text for result in engine.generate(prompts, GREEDY)]

    async def streamed(prompt):
        return "".join([piece.text async for piece in engine.stream(prompt, GREEDY)])

    def ask(i):
        return (
            asyncio.run(streamed(prompts[i]))
            if i % 2
            else engine.generate([prompts[i]], GREEDY)[0].text
        )

    steps = engine.stats().steps
    model.gate.clear()
    with ThreadPoolExecutor(8) as threads:
        texts = threads.map(ask, range(8))
        wait_until(lambda: len(engine.core.outputs.generations) == 8)
        model.gate.set()
        assert list(texts) == expected
    assert engine.stats().steps - steps <= GREEDY.max_tokens + 1


def test_no_prompt_of_a_long_batch_is_refused_for_load(tiny_llama):
    engine = Engine(
        tiny_llama, max_num_seqs=2, max_queued_requests=0, max_wait=1e-6, kv_cache_tokens=512
    )
    results = engine.generate((f"prompt {i}" for i in range(7)), GREEDY)
    assert [result.outputs[0].index for result in results] == list(range(7))


def test_each_prompt_can_have_its_own_params_in_numpy(engine):
    params = [
        SamplingParams(
            max_tokens=count,
            ignore_eos=True,
            seed=np.uint8(3),
            top_p=np.float32(0.5),
            stop_token_ids=np.array([0]),
        )
        for count in np.arange(1, 4)
    ]
    results = engine.generate(np.arange(20, 35).reshape(3, 5), params)
    assert [len(result.outputs[0].token_ids) for result in results] == [1, 2, 3]
    assert json.dumps(results[2].prompt.token_ids) == "[30, 31, 32, 33, 34]"


@pytest.mark.parametrize(
    "given",
    [
        {"max_tokens": 3.5},
        {"n": "2"},
        {"n": None},
        {"seed": 0.5},
        {"temperature": "hot"},
        {"stop": [1]},
        {"stop": 5},
        {"stop_token_ids": ["a"]},
        {"logit_bias": {"a": 1}},
        {"logit_bias": [1]},
        {"grammar": 5},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_is_named(given):
    with pytest.raises(InvalidRequestError, match=next(iter(given))) as error:
        SamplingParams(**given)
    assert error.value.param == next(iter(given))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.generate(["a", "a" * 3000], GREEDY), r"prompts\[1\]: .*maximum context"),
        (lambda e: e.generate([1, 2], GREEDY), r"prompts\[0\]: a prompt must be"),
        (lambda e: e.generate([[1.5]], GREEDY), r"prompts\[0\]: a prompt must be"),
        (lambda e: e.generate(None), "prompts must be a list"),
        (lambda e: e.generate("a", {"max_tokens": 1}), "params must be"),
        (lambda e: e.generate(["a", "b"], [GREEDY]), "1 params for 2 prompts"),
        (lambda e: e.embed(["a", ""]), r"texts\[1\]: .*empty"),
        (lambda e: e.chat([ASK, [{"role": "usr"}]]), r"conversations\[1\]: messages.0.role"),
        (lambda e: e.rerank("a", [5]), r"documents\[0\]: documents takes text"),
        (lambda e: e.rerank("a", ["b"]), "neither a reranker"),
        (lambda e: e.chat(ASK, tool_chioce="none"), "no argument tool_chioce"),
    ],
)
def test_a_wrong_argument_is_named_before_any_work(engine, call, message):
    steps = engine.stats().steps
    with pytest.raises(InvalidRequestError, match=message):
        call(engine)
    assert engine.stats().steps == steps


@pytest.mark.parametrize("schema", [Answer, Answer.model_json_schema()])
def test_a_schema_is_a_dict_or_a_model(engine, schema):
    for grammar in (schema, Grammar("json", schema)):
        (result,) = engine.generate("a", SamplingParams(grammar=grammar, seed=0, max_tokens=400))
        assert Answer.model_validate_json(result.text).colour in ("red", "blue")


def test_chat_and_embed_answer_as_http_does(engine, tiny_llama):
    schema = Answer.model_json_schema()
    tools = [{"type": "function", "function": {"name": "paint", "parameters": schema}}]
    forced = {"tools": tools, "tool_choice": tools[0]}
    with LiveServer(tiny_llama) as server:
        create, usual = server.client.chat.completions.create, {"model": "", "messages": ASK}
        text = create(**usual, temperature=0, max_tokens=6).choices[0].message.content
        (call,) = (
            create(**usual, **forced, temperature=0, max_tokens=400).choices[0].message.tool_calls
        )
        vector = server.client.embeddings.create(model="", input="Hi").data[0].embedding

    assert [
        r.text for r in engine.chat([ASK, ASK], SamplingParams(temperature=0, max_tokens=6))
    ] == [text] * 2
    (result,) = engine.chat(ASK, SamplingParams(temperature=0, max_tokens=400), **forced)
    (choice,) = result.choices
    assert (type(result), type(choice)) == (ChatResult, ChatChoice)
    assert [(c.name, c.arguments) for c in choice.tool_calls] == [
        ("paint", call.function.arguments)
    ]
    answered = {"role": "tool", "tool_call_id": choice.tool_calls[0].id, "content": "done"}
    (later,) = engine.chat([*ASK, choice.message, answered], GREEDY, tools=tools)
    assert "done" in engine.tokenizer.decode(later.prompt.token_ids)
    assert engine.embed(["Hi", "Ho"])[0].tolist() == vector
    assert engine.embed("Hi there", truncate_prompt_tokens=2)[0].tolist() == vector


def test_a_progress_bar_counts_the_prompts(engine, capsys):
    engine.generate(["a", "b", "c"], GREEDY)
    assert not capsys.readouterr().err
    engine.generate(["a", "b", "c"], GREEDY, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_ctrl_c_stops_a_call_and_leaves_the_engine_usable(tiny_llama, caplog):
    model = Ledger(tiny_llama)
    engine = Engine(model, kv_cache_tokens=4096)

    def interrupt():
        wait_until(lambda: engine.core.outputs.generations)
        signal.raise_signal(signal.SIGINT)  # in this thread, so it wakes no wait of the caller's

    model.gate.clear()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[5]] * 100, ENDLESS)
    signal.signal(signal.SIGINT, handler)
    wait_until(lambda: not engine.core.outputs.generations)
    model.gate.set()
    assert len(engine.generate([[5]], GREEDY)[0].outputs[0].token_ids) == 6
    assert engine.stats().generated_tokens == 6
    assert not caplog.records  # of a step that failed because its gate never opened


async def test_closing_a_stream_or_the_engine_ends_the_work(tiny_llama):
    engine = Engine(tiny_llama, kv_cache_tokens=8192)
    long = SamplingParams(max_tokens=2000, ignore_eos=True)
    left, cut = engine.stream("a", long), engine.stream("b", long)
    await anext(left), await anext(cut)
    await left.aclose()
    wait_until(lambda: len(engine.core.outputs.generations) < 2)
    engine.close()
    with pytest.raises(GenerationError, match="closed"):
        [piece async for piece in cut]
    with pytest.raises(GenerationError, match="closed"):
        engine.generate("a", GREEDY)


def test_the_example_in_the_docs_embeds_reranks_and_chats(monkeypatch):
    monkeypatch.setenv("CHAT_MODEL", SMOL)
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/answers.py"))
    reply = TestClient(example["app"]).get("/answer?question=What was the miller's fee?").json()
    assert reply["note"] == example["NOTES"][3]
    assert "miller" in reply["answer"].lower()
    with pytest.raises(InvalidRequestError, match="scores, not embeddings"):
        example["reranker"].embed("a")
