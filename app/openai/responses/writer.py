"""Builds a response from a turn's pieces, and tells of each step as a stream event."""

import asyncio
import time
from collections.abc import Iterator

from headrace.app.chat.events import Event
from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import Piece, Turn
from headrace.app.openai.chat_logprobs import MANY_LOGPROBS, chat_logprobs, content_scores
from headrace.app.openai.responses.listing import Json, new_id
from headrace.app.openai.responses.request import ResponsesRequest

# For each kind of event: the item that holds it, and the name that its deltas go by.
_ITEM_TYPES = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_INPUTS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponseWriter:
    """Events share objects with the response as it grows: render each before taking the next."""

    def __init__(
        self, ctx: RequestContext, request: ResponsesRequest, response: Json, turn: Turn
    ) -> None:
        self._model = ctx.model
        self._vocabulary = ctx.model.vocabulary_for(request.return_tokens_as_token_ids)
        self._turn = turn
        self.response = response
        self._sequence = 0
        self._item: Json | None = None  # the open one
        self._part: Json = {}  # its content, unless it is a call
        self._scores: list[Json] = []  # of tokens whose text has not been given out yet

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self.response | {"output": []})

    def add(self, piece: Piece) -> Iterator[Json]:
        if piece.output.logprobs:
            self._hold_scores(piece)
        for event in piece.events:
            kind = _ITEM_TYPES.get(event.kind)
            if event.kind == "call" or (kind and kind != (self._item or {}).get("type")):
                yield from self._close("completed")
                yield from self._open(event)
            if event.kind != "call":
                yield self._delta(event.text)
        if piece.finish_reason:
            yield from self._finish(
                "incomplete" if piece.finish_reason == "length" else "completed"
            )

    async def add_whole(self) -> None:
        """Waits for the whole turn and adds it, for a response that does not stream."""
        (piece,) = await self._turn.whole()
        if len(piece.output.logprobs or ()) > MANY_LOGPROBS:
            await asyncio.to_thread(list, self.add(piece))
        else:
            list(self.add(piece))

    def end(self) -> Json:
        return self._event(self.response["status"], response=self.response)

    def error(self, error: ApiError) -> Json:
        return error_event(error, self._sequence)

    def _hold_scores(self, piece: Piece) -> None:
        output, turn = piece.output, self._turn
        thought = turn.reasoning_tokens - (turn.completion_tokens - len(output.token_ids))
        if thought > 0:
            self._scores.clear()
        scores = content_scores(output, self._model.engine.info.eos_token_ids)
        self._scores += chat_logprobs(scores[max(0, thought) :], self._vocabulary)

    def _open(self, event: Event) -> Iterator[Json]:
        item: Json
        if event.kind == "call":
            tool = self._turn.tools[event.text]
            kind = "custom_tool_call" if tool.custom else "function_call"
            item = {
                "type": kind,
                "id": new_id("ctc" if tool.custom else "fc"),
                "call_id": event.call_id,
                "name": tool.own_name,
                _INPUTS[kind]: "",
            }
            if tool.namespace:
                item["namespace"] = tool.namespace
            self._part = {}
        elif event.kind == "reasoning":
            item = {"id": new_id("rs"), "summary": [], "content": []}
            self._part = {"type": "reasoning_text", "text": ""}
        else:
            item = {"id": new_id("msg"), "role": "assistant", "content": []}
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._item = item = {"type": _ITEM_TYPES[event.kind], "status": "in_progress", **item}
        self.response["output"].append(item)
        yield self._event("output_item.added", output_index=self._index, item=item)
        if self._part:
            item["content"].append(self._part)
            yield self._about_item("content_part.added", part=self._part)

    def _delta(self, text: str) -> Json:
        item, fields = self.response["output"][-1], {}
        if self._part:
            self._part["text"] += text
        else:
            item[_INPUTS[item["type"]]] += text
        if "logprobs" in self._part:
            fields["logprobs"], self._scores = self._scores, []
            self._part["logprobs"] += fields["logprobs"]
        return self._about_item(f"{_STREAMS[item['type']]}.delta", delta=text, **fields)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        item["status"], done = status, f"{_STREAMS[item['type']]}.done"
        if self._part:
            whole = {name: self._part[name] for name in ("text", "logprobs") if name in self._part}
            yield self._about_item(done, **whole)
            yield self._about_item("content_part.done", part=self._part)
        else:
            field = _INPUTS[item["type"]]
            yield self._about_item(done, name=item["name"], **{field: item[field]})
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _finish(self, status: str) -> Iterator[Json]:
        if self._item is None:  # clients look for a message, even an empty one
            yield from self._open(Event("text", ""))
        if self._scores and "logprobs" in self._part:
            yield self._delta("")
        yield from self._close(status)
        self.response["status"] = status
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        self.response["usage"] = usage_of(self._turn)

    @property
    def _index(self) -> int:
        return len(self.response["output"]) - 1

    def _about_item(self, name: str, /, **fields: object) -> Json:
        if self._part:
            fields["content_index"] = 0
        item_id = self.response["output"][-1]["id"]
        return self._event(name, item_id=item_id, output_index=self._index, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sequence += 1
        return {"type": f"response.{name}", "sequence_number": self._sequence - 1, **fields}


def error_event(error: ApiError, number: int) -> Json:
    """The SDK's type has these fields at the top, but its reader looks for them nested."""
    fields = {"code": error.code, "message": str(error), "param": error.param}
    return {"type": "error", "sequence_number": number, **fields, **error.openai_body()}


def usage_of(turn: Turn) -> Json:
    generation = turn.generation
    return {
        "input_tokens": generation.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": generation.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": turn.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
        "total_tokens": generation.prompt_tokens + turn.completion_tokens,
    }


def blank_response(model: str, request: ResponsesRequest) -> Json:
    echoed = request.model_dump(
        include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_none=True
    )
    if request.text.format.type == "json_schema":
        echoed["text"]["format"].setdefault("name", "response")
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "conversation": request.conversation_id and {"id": request.conversation_id},
        **echoed,
        **{name: getattr(request, name) for name in _ECHOED_AS_GIVEN},
    }


_ECHOED_AS_GIVEN = (
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_logprobs",
    "top_p",
)
