"""Checks that an agent's turn survives each chat template, with the template as its own oracle.

    python -m tests.app.check_templates PATH...

A path is a Jinja file, a folder of them, a model's folder or a GGUF file. The template renders a
turn that thinks and makes two calls, and a tiny model on a real server is made to say that text.
"""

import argparse
import itertools
import json
import os
import re
import tempfile
from pathlib import Path

import jsonschema
import transformers

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Reply
from headrace.app.chat.known_formats import describe
from headrace.app.chat.parser import ReplyParser
from headrace.engine.checkpoints.tokenizer import Tokenizer
from tests.app.chatting import CHAT, both_ways, save_template, saying, tools
from tests.app.live import LiveServer
from tests.schemas import DIGIT, record
from tests.tiny import save_tokenizer

READ = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where."},
        "lines": {"type": "integer", "enum": [1, 20]},
        "digits": {"type": "string"},
        "follow": {"type": "boolean"},
        "options": record(
            tags={"type": "array", "items": {"type": "string"}}, depth={"type": "number"}
        ),
    },
    "required": ["path"],
}
FUNCTIONS = [
    {"name": "fs.read-file", "description": "Reads a file.", "parameters": READ},
    {"name": "wait", "description": "Waits.", "parameters": record(seconds=DIGIT)},
]
PASSED = {
    "path": "a \"b\"\n\t'c' \\ é <d> }])",
    "lines": 20,
    "digits": "7",
    "follow": True,
    "options": {"tags": ["x, y", '"z"\n'], "depth": 1.5},
}
CALLS = [("fs.read-file", PASSED), ("wait", {"seconds": 2})]
IDS = ["first0001", "second002"]
RESULTS = ["It says hello.", "Done waiting."]
THOUGHT = "I should read it.\nThen rest."
QUESTION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is in it?"},
]
ASKED = {"messages": QUESTION, "tools": tools(*FUNCTIONS), "enable_thinking": True}
MARKER = re.compile(r"<[^<>\s=]{2,}>|\[[A-Z_/]+\]")


class Oracle:
    """Renders the turn with transformers alone, in the first shape that the template shows."""

    def __init__(self, source, folder):
        save_tokenizer(folder, source)
        self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.prompt = self.render([], prompt=True)
        shapes = itertools.product((2, 1), ("keys", "part", None), (False, True))
        self.turn = next(filter(self._is_shown, itertools.starmap(self._turn, shapes)), None)

    def render(self, messages, *, prompt=False):
        return self._tokenizer.apply_chat_template(
            QUESTION + messages,
            tools=tools(*FUNCTIONS),
            add_generation_prompt=prompt,
            tokenize=False,
            enable_thinking=True,
            thinking=True,
        )

    def tokens(self):
        """Returns what the model's tokenizer is taken to have as special tokens."""
        plain = self.render([{"role": "assistant", "content": "Hello."}])
        ending = plain.partition("Hello.")[2].strip()
        found = MARKER.findall(plain + self.prompt + self.render([self.turn] if self.turn else []))
        return [*dict.fromkeys(found + ([ending] if ending and not MARKER.match(ending) else []))]

    def written(self):
        """Returns the turn as the model writes it."""
        whole = self.render([self.turn])
        shared = len(os.path.commonprefix([whole, self.prompt]))  # noqa: RUF071
        inside = (m.start() for m in MARKER.finditer(whole) if m.start() < shared < m.end())
        return whole[next(inside, shared) :]

    def next_prompt(self):
        ids = [call["id"] for call in self.turn.get("tool_calls", [])] or IDS
        results = [
            {"role": "tool", "tool_call_id": call_id, "content": result}
            for call_id, result in zip(ids, RESULTS, strict=False)
        ]
        return self.render([self.turn, *results], prompt=True)

    def _turn(self, count, place, named_ids):
        calls = [
            {
                "id": f"functions.{name}:{number}" if named_ids else IDS[number],
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for number, (name, arguments) in enumerate(CALLS[:count])
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        if place == "part":
            return turn | {"content": [{"type": "thinking", "thinking": THOUGHT}]}
        keys = ("reasoning_content", "reasoning", "thinking") if place else ()
        return turn | dict.fromkeys(keys, THOUGHT)

    def _is_shown(self, turn):
        try:
            text = self.render([turn]).rpartition(QUESTION[-1]["content"])[2]
        except Exception:
            return False
        thinks = "thinking" in turn or turn["content"]
        named = all(call["function"]["name"] in text for call in turn["tool_calls"])
        return named and (THOUGHT in text or not thinks)


def check(source, special=None):
    """Returns a line on what was found, or raises. `special` are the model's special tokens."""
    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(source, folder)
        tokens = oracle.tokens() if special is None else special
        save_template(folder, source, [], tokens, max_position_embeddings=16384)
        with LiveServer(folder, kv_cache_tokens=16384) as server:
            return _check(server, oracle)


def _check(server, oracle):
    template = server.served.chat_template
    reply = template.reply_format
    if oracle.turn:
        written, note = oracle.written(), ""
        calls = CALLS[: len(oracle.turn["tool_calls"])]
    else:  # it expects calls back as text, so it cannot vouch for their format
        written = reply.calls.write(
            [(name, json.dumps(passed, ensure_ascii=False)) for name, passed in CALLS]
        )
        if reply.thinks:
            written = f"{reply.thought.start}\n{THOUGHT}\n{reply.thought.end}\n{written}"
        oracle.turn = {"role": "assistant", "content": written}
        calls, note = CALLS, "; the template shows no calls"
    expected = (THOUGHT if THOUGHT in written else "", "", calls)

    rendered, render = [], template.render
    template.render = lambda conversation: rendered.append(render(conversation)) or rendered[-1]

    def last_prompt():
        return server.engine.tokenizer.decode(rendered[-1].token_ids)

    for api in (_chat, _responses, _messages):
        with saying(server, written):
            heard, go_on = api(server)
        assert heard == expected, f"{api.__name__[1:]} gave {heard} for {written!r}"
        _same_prompt(last_prompt(), oracle.prompt)
        go_on()
        _same_prompt(last_prompt(), oracle.next_prompt())

    ends = server.engine.info.eos_token_ids | template.end_token_ids
    ids = itertools.takewhile(lambda i: i not in ends, server.engine.tokenizer.encode(written))
    text = server.engine.tokenizer.decode(list(ids))
    _check_cuts(reply, rendered[0].reasoning, text, expected)
    with saying(server, text):
        for bound in ({"tool_choice": "required"}, {"tools": tools(*FUNCTIONS, strict=True)}):
            answer = server.http.post(CHAT, json=ASKED | bound)
            assert answer.status_code == 200, f"with {min(bound)}, the grammar refuses {text!r}"
            assert _heard(answer.json()["choices"][0]["message"]) == expected
    _check_random_call(server)
    return f"{describe(reply)}; {len(calls)} in a turn{note}"


def _same_prompt(built, own):
    at = len(os.path.commonprefix([built, own]))  # noqa: RUF071
    around = slice(max(0, at - 40), at + 80)
    if FUNCTIONS[0]["description"] in own:  # otherwise the server has to describe the tools itself
        assert built == own, f"the prompt has {built[around]!r}, the template {own[around]!r}"


def _check_cuts(reply, thought, text, expected):
    offered = {function["name"]: Tool(**function) for function in FUNCTIONS}
    for pieces in [[*text], *([text[:at], text[at:]] for at in range(len(text)))]:
        parser, read = ReplyParser(reply, thought, offered), Reply()
        for piece in pieces:
            read.add(parser.push(piece, None))
        read.add(parser.push("", "stop"))
        calls = [(call.name, json.loads(call.arguments)) for call in read.calls]
        assert (read.reasoning, read.text, calls) == expected, f"cut as {pieces[:2]}"


def _check_random_call(server):
    (tool,) = tools(FUNCTIONS[1])
    body = {"tools": [tool], "tool_choice": tool, "temperature": 1.5, "max_tokens": 400}
    (choice,) = both_ways(server, thinking_token_budget=3, enable_thinking=True, **body)
    assert choice["finish"] == "tool_calls", f"a random model's forced call was {choice}"
    jsonschema.validate(json.loads(choice["calls"][0][1]), FUNCTIONS[1]["parameters"])


def _post(server, path, body):
    answer = server.http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def _heard(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content", ""), message.get("content") or "", calls


def _chat(server):
    """Each API returns what it heard, streamed and not, and a way to send the results back."""
    message = _post(server, CHAT, ASKED)["choices"][0]["message"]
    with server.client.chat.completions.stream(
        model=server.model, messages=[], extra_body=ASKED
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert _heard(choice.message.to_dict()) == _heard(message)
    assert choice.finish_reason == "tool_calls", f"chat gave {message}"

    def go_on():
        results = []
        for call, call_id, result in zip(message["tool_calls"], IDS, RESULTS, strict=False):
            call["id"] = call_id
            results.append({"role": "tool", "tool_call_id": call_id, "content": result})
        _post(server, CHAT, ASKED | {"messages": [*QUESTION, message, *results], "max_tokens": 1})

    return _heard(message), go_on


def _responses(server):
    offered = [{"type": "function", **function} for function in FUNCTIONS]
    body = {"input": QUESTION, "tools": offered, "enable_thinking": True, "store": False}
    path = "/v1/responses"

    def heard(items):
        def text(kind):
            return "".join(p["text"] for i in items if i["type"] == kind for p in i["content"])

        calls = [(i["name"], json.loads(i["arguments"])) for i in items if "arguments" in i]
        return text("reasoning"), text("message"), calls

    items = _post(server, path, body)["output"]
    assert heard(server.events(path, body)[-1]["response"]["output"]) == heard(items)

    def go_on():
        results, calls = [], [item for item in items if "arguments" in item]
        for call, call_id, result in zip(calls, IDS, RESULTS, strict=False):
            call["call_id"] = call_id
            results.append({"type": "function_call_output", "call_id": call_id, "output": result})
        _post(server, path, body | {"input": QUESTION + items + results, "max_output_tokens": 1})

    return heard(items), go_on


def _messages(server):
    path = "/v1/messages"
    body = {
        "system": QUESTION[0]["content"],
        "messages": QUESTION[1:],
        "tools": [{**function, "input_schema": function["parameters"]} for function in FUNCTIONS],
        "thinking": {"type": "adaptive"},
        "max_tokens": 2000,
    }
    blocks = _post(server, path, body)["content"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    streamed = [""] * len(blocks)
    for event in server.events(path, body):
        if event["type"] == "content_block_delta":
            streamed[event["index"]] += list(event["delta"].values())[1]
    for block, text in zip(blocks, streamed, strict=True):
        assert json.loads(text) == block["input"] if block in uses else text == block[block["type"]]

    def go_on():
        results = []
        for use, call_id, result in zip(uses, IDS, RESULTS, strict=False):
            use["id"] = call_id
            results.append({"type": "tool_result", "tool_use_id": call_id, "content": result})
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        _post(server, path, body | {"messages": QUESTION[1:] + turns, "max_tokens": 1})

    thought, text = ("".join(b.get(kind, "") for b in blocks) for kind in ("thinking", "text"))
    return (thought, text, [(use["name"], use["input"]) for use in uses]), go_on


def _templates(path):
    """Yields each template's name and source, and its model's special tokens if they are known."""
    if path.suffix == ".gguf" or (path / "tokenizer.json").exists():
        tokenizer = Tokenizer(path)
        source = tokenizer.pretrained.get_chat_template(tools=tools(*FUNCTIONS))
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        yield path.name, source, [token for token in added if token.strip() and token in source]
        return
    for file in sorted(path.glob("*.jinja")) if path.is_dir() else [path]:
        yield file.name, file.read_text(encoding="utf-8-sig"), None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path)
    transformers.logging.disable_progress_bar()
    outcomes = []
    for path in parser.parse_args().paths:
        for name, source, special in _templates(path):
            try:
                outcomes.append((True, check(source, special)))
            except Exception as error:
                outcomes.append((False, f"{type(error).__name__}: {error}"))
            print(f"{'ok  ' if outcomes[-1][0] else 'FAIL'} {name}: {outcomes[-1][1]}", flush=True)
    passed = sum(ok for ok, _ in outcomes)
    print(f"{passed} of {len(outcomes)} templates pass")
    raise SystemExit(0 if outcomes and passed == len(outcomes) else 1)


if __name__ == "__main__":
    main()
