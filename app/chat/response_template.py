"""Parses replies by a model's own `response_template`, with transformers' parser."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Event, Finish, call_event
from headrace.app.chat.rendering import as_definition
from headrace.engine.errors import StartupError
from headrace.engine.outputs import FinishReason

_THOUGHT_FIELDS = {"thinking", "reasoning", "reasoning_content"}
_CALLS_FIELD = "tool_calls"


class ResponseTemplate:
    def __init__(self, spec: dict[str, Any]) -> None:
        # Imported here, since few models have one.
        from transformers.utils.chat_parsing import ResponseParser, response_templates

        self._parser_type = ResponseParser
        try:
            self._spec = response_templates.load_response_template(spec)
        except ValueError as error:
            remedy = "--tool-call-parser sets it aside"
            message = f"the model's response_template is invalid ({remedy}): {error}"
            raise StartupError(message) from error
        self.markup = json.dumps(spec, ensure_ascii=False).replace("\\", "")
        self.thinks = bool(_THOUGHT_FIELDS & self._spec.fields.keys())
        self.calls = _CALLS_FIELD in self._spec.fields

    def opening(self, prompt: str) -> str:
        """What the prompt already holds of the reply."""
        anchored = self._spec.start_anchor_re.search(prompt)
        return self._spec.truncate_past_last_anchor(prompt) if anchored else ""

    def parser(self, opening: str, tools: Sequence[Tool], *, parallel: bool) -> "TemplateParser":
        definitions: list[Any] = [as_definition(tool) for tool in tools]
        parser = self._parser_type(self._spec, opening, tools=definitions)
        return TemplateParser(parser, {tool.name for tool in tools}, parallel)


class TemplateParser:
    """A call is given out once it is whole. One that is malformed or not on offer is text."""

    def __init__(self, parser: Any, names: set[str], parallel: bool) -> None:
        self._parser = parser
        self._names = names
        self._parallel = parallel
        self._call = ""  # the text of the open one
        self._space: str | None = None  # held at the end of a region; None before its first word
        self._called = False
        self.finish_reason: Finish | None = None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        events: list[Event] = []
        if self._parser is None:
            events.append(Event("text", text))
        else:
            self._parse(text, finish_reason, events)
        self.finish_reason = finish_reason
        if finish_reason == "stop" and self._called:
            self.finish_reason = "tool_calls"
        return [event for event in events if event.text]

    def _parse(self, text: str, finish_reason: FinishReason | None, events: list[Event]) -> None:
        # A line at a time, since a fault takes with it all that the same feed had found.
        lines = text.splitlines(keepends=True)[::-1]
        try:
            while lines:
                self._take(self._parser.feed(lines[-1]), events)
                lines.pop()
            if finish_reason == "stop" or (finish_reason and not self._call):
                self._take(self._parser.finalize()[1], events)
        except (ValueError, KeyError, TypeError, RecursionError):
            events.append(Event("text", self._call + "".join(reversed(lines))))
            self._parser = None

    def _take(self, found: list[dict[str, Any]], events: list[Event]) -> None:
        for event in found:
            is_call = event["field"] == _CALLS_FIELD
            if event["type"] == "region_close":
                events += self._calls(event["value"]) if is_call else []
                self._call, self._space = "", None
            elif event["type"] == "region_chunk" and is_call:
                self._call += event["text"]
            elif event["type"] == "region_chunk":
                events.append(self._trimmed(event["field"], event["text"]))

    def _trimmed(self, field: str, text: str) -> Event:
        kind: Literal["reasoning", "text"] = "reasoning" if field in _THOUGHT_FIELDS else "text"
        text = text.lstrip() if self._space is None else self._space + text
        given = text.rstrip()
        if text:
            self._space = text[len(given) :]
        return Event(kind, given)

    def _calls(self, value: Any) -> list[Event]:
        events: list[Event] = []
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, Mapping) else None
            if not isinstance(function, Mapping) or str(function.get("name")) not in self._names:
                return [*events, Event("text", self._call)]
            if self._parallel or not self._called:
                arguments = function.get("arguments") or {}
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                events += [call_event(function["name"]), Event("arguments", arguments)]
                self._called = True
        return events
