"""Custom tools take free text. To a model, each is a function with one string argument."""

import json
from collections.abc import Collection

from pydantic_core import from_json

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Event, Finish, Parser
from headrace.engine.outputs import FinishReason
from headrace.engine.params import Grammar

INPUT = "input"


def custom_tool(name: str, description: str | None, grammar: Grammar | None) -> Tool:
    about = "The tool's whole input, as plain text."
    if grammar is not None:
        kind = "regular expression" if grammar.kind == "regex" else "Lark grammar"
        about += f" It must match this {kind}:\n{grammar.source}"
    parameters = {
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": about}},
        "required": [INPUT],
        "additionalProperties": False,
    }
    strict = grammar is not None
    return Tool(name, description, parameters, strict, custom=True, grammar=grammar)


def custom_arguments(text: str) -> str:
    return json.dumps({INPUT: text}, ensure_ascii=False)


class CustomCalls:
    """Wraps a parser, and gives out a custom call's input, whole, in place of its arguments."""

    def __init__(self, parser: Parser, names: Collection[str]) -> None:
        self._parser = parser
        self._names = names
        self._arguments: list[str] | None = None  # of the open custom call
        self.finish_reason: Finish | None = None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        events = []
        for event in self._parser.push(text, finish_reason):
            if event.kind == "arguments" and self._arguments is not None:
                self._arguments.append(event.text)
                continue
            events += [*self._close(), event]
            if event.kind == "call" and event.text in self._names:
                self._arguments = []
        self.finish_reason = self._parser.finish_reason
        return events + self._close() if finish_reason else events

    def _close(self) -> list[Event]:
        arguments, self._arguments = "".join(self._arguments or ()), None
        try:
            values = from_json(arguments, allow_partial="trailing-strings")
        except ValueError:
            values = arguments
        text = values.get(INPUT, values and arguments) if isinstance(values, dict) else arguments
        return [Event("arguments", str(text))] if text else []
