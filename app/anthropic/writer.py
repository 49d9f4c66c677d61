"""Builds a message from a turn's pieces, and tells of each step as a stream event."""

import uuid
from collections.abc import Iterator
from typing import Any

import orjson
from pydantic_core import from_json, to_json

from headrace.app.chat.events import Event
from headrace.app.gateway.turn import Piece, Turn

Json = dict[str, Any]

# For each kind of event: the type of its block, and the type and field of its deltas.
_BLOCKS = {
    "text": ("text", "text_delta", "text"),
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "call": ("tool_use", "", ""),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageWriter:
    """Events share objects with the message as it grows: render each before taking the next."""

    def __init__(self, model: str, turn: Turn, *, reports_cache: bool) -> None:
        """Anthropic's `input_tokens` leaves out cached ones, where a request asks for caching."""
        self._reports_cache = reports_cache
        self._turn = turn
        self._texts: list[str] = []  # of the open block
        self.message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.message}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def add(self, piece: Piece) -> Iterator[Json]:
        blocks = self.message["content"]
        for event in piece.events:
            kind, delta_type, name = _BLOCKS[event.kind]
            if event.kind == "call" or not blocks or blocks[-1]["type"] != kind:
                yield from self._close()
                yield self._open(event)
            if event.kind != "call":
                self._texts.append(event.text)
                delta = {"type": delta_type, name: event.text}
                yield {"type": "content_block_delta", "index": len(blocks) - 1, "delta": delta}
        if piece.finish_reason:
            yield from self._finish(_STOP_REASONS[piece.finish_reason], piece.output.stop_reason)

    def _open(self, event: Event) -> Json:
        blocks, self._texts = self.message["content"], []
        if event.kind == "call":
            blocks.append(
                {"type": "tool_use", "id": event.call_id, "name": event.text, "input": {}}
            )
        elif event.kind == "reasoning":
            blocks.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            blocks.append({"type": "text", "text": ""})
        return {
            "type": "content_block_start",
            "index": len(blocks) - 1,
            "content_block": blocks[-1],
        }

    def _close(self) -> Iterator[Json]:
        if not (blocks := self.message["content"]):
            return
        block, text = blocks[-1], "".join(self._texts)
        if block["type"] == "tool_use":
            block["input"] = _input(text)
        else:
            block[block["type"]] = text
        yield {"type": "content_block_stop", "index": len(blocks) - 1}

    def _finish(self, reason: str, matched: int | str | None) -> Iterator[Json]:
        if not self.message["content"]:  # clients read the first block without looking
            yield self._open(Event("text", ""))
        yield from self._close()
        stop: Json = {"stop_reason": reason, "stop_sequence": None}
        if reason == "end_turn" and isinstance(matched, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": matched}
        self.message |= stop
        self.message["usage"] = self._usage()
        yield {"type": "message_delta", "delta": stop, "usage": self.message["usage"]}
        yield {"type": "message_stop"}

    def _usage(self) -> Json:
        generation = self._turn.generation
        cached = generation.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": generation.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._turn.completion_tokens,
        }


def _input(arguments: str) -> object:
    """Of a call that was cut short, the arguments that are whole."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    # Encoded here, since a model may write an integer that is too long for orjson.
    return orjson.Fragment(to_json(parsed, inf_nan_mode="null"))
