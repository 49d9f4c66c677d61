"""A turn as OpenAI's chat completion, streamed or whole."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.responses import Response

from headrace.app.chat.events import Event, Reply
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import Piece, Turn
from headrace.app.http.replies import JsonReply
from headrace.app.http.streams import DONE, Envelope, EventStream
from headrace.app.openai.chat_logprobs import MANY_LOGPROBS, chat_logprobs, content_scores
from headrace.app.openai.chat_request import ChatRequest
from headrace.app.openai.logprobs import prompt_logprobs
from headrace.app.openai.usage import usage

_Json = dict[str, Any]

_INPUTS = {"function": "arguments", "custom": "input"}  # by the type of a call


class ChatReply:
    def __init__(self, ctx: RequestContext, request: ChatRequest, turn: Turn, echoed: str) -> None:
        self._ctx = ctx
        self._request = request
        self._turn = turn
        self._echoed = echoed
        self._vocabulary = ctx.model.vocabulary_for(request.return_tokens_as_token_ids)
        self._eos = ctx.model.engine.info.eos_token_ids
        self._shared = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": ctx.model_name,
        }
        self._calls: dict[int, int] = {}  # how many each choice has opened, once it has begun
        self._open_kinds: dict[int, str] = {}  # the type of each choice's latest call

    async def response(self) -> Response:
        if self._request.stream:
            return EventStream(self._ctx, self._events())
        choices = [
            await self._choice(piece, "message", self._message(piece))
            for piece in await self._turn.whole()
        ]
        reply = {**self._shared, "choices": choices, "usage": self._usage()}
        return JsonReply(reply | await self._prompt_fields())

    async def _events(self) -> AsyncIterator[bytes]:
        request, envelope = self._request, Envelope(**self._shared)
        wanted, itemized = request.stream_options, request.logprobs or request.return_token_ids

        def chunk(choice: object, **fields: object) -> bytes:
            if wanted.continuous_usage_stats:
                fields["usage"] = self._usage()
            elif wanted.include_usage:
                fields["usage"] = None
            return envelope.event({"choices": [choice], **fields})

        async for piece in self._turn:
            index, rendered = piece.output.index, b""
            if index not in self._calls:
                # The role goes alone: the SDK's accumulator counts a first chunk's logprobs twice.
                role = {"role": "assistant", "content": self._echoed}
                opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
                rendered = chunk(opening, **({} if self._calls else await self._prompt_fields()))
                self._calls[index] = 0
            if piece.events or piece.finish_reason or itemized:
                rendered += chunk(await self._choice(piece, "delta", self._delta(piece)))
            if rendered:
                yield rendered
        if wanted.include_usage:
            yield envelope.event({"choices": [], "usage": self._usage()})
        yield DONE

    async def _choice(self, piece: Piece, key: str, said: _Json) -> _Json:
        output, request = piece.output, self._request
        choice = {
            "index": output.index,
            key: said,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
        }
        if piece.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if request.return_token_ids:
            choice["token_ids"] = output.token_ids
        if request.logprobs:
            heavy = len(output.token_ids) * request.n > MANY_LOGPROBS
            scores = await asyncio.to_thread(self._scores, piece) if heavy else self._scores(piece)
            choice["logprobs"] = scores
        return choice

    def _scores(self, piece: Piece) -> orjson.Fragment:
        output = piece.output
        aligned = self._request.return_token_ids  # then there is a score for every id
        scores = (output.logprobs or ()) if aligned else content_scores(output, self._eos)
        content = chat_logprobs(scores, self._vocabulary)
        return orjson.Fragment(orjson.dumps({"content": content, "refusal": None}))

    def _message(self, piece: Piece) -> _Json:
        reply = Reply(text=self._echoed).add(piece.events)
        content = reply.text or (None if reply.calls else "")
        message: _Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [self._call(c.id, c.name, c.arguments) for c in reply.calls]
        return message

    def _delta(self, piece: Piece) -> _Json:
        delta: _Json = {}
        for event in piece.events:
            if event.kind == "text":
                delta["content"] = delta.get("content", "") + event.text
            elif event.kind == "reasoning":
                delta["reasoning_content"] = delta.get("reasoning_content", "") + event.text
            else:
                self._add_call(delta.setdefault("tool_calls", []), event, piece.output.index)
        return delta

    def _add_call(self, calls: list[_Json], event: Event, choice: int) -> None:
        if event.kind == "call":
            calls.append(
                {"index": self._calls[choice], **self._call(event.call_id, event.text, "")}
            )
            self._calls[choice] += 1
            self._open_kinds[choice] = calls[-1]["type"]
            return
        kind = self._open_kinds[choice]
        if not calls:
            calls.append(
                {"index": self._calls[choice] - 1, "type": kind, kind: {_INPUTS[kind]: ""}}
            )
        calls[-1][kind][_INPUTS[kind]] += event.text

    def _call(self, call_id: str, name: str, text: str) -> _Json:
        kind = "custom" if self._turn.tools[name].custom else "function"
        return {"id": call_id, "type": kind, kind: {"name": name, _INPUTS[kind]: text}}

    async def _prompt_fields(self) -> _Json:
        request, (prompt,) = self._request, self._turn.generation.prompts
        fields: _Json = {"prompt_token_ids": prompt.token_ids} if request.return_token_ids else {}
        if (count := request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = await asyncio.to_thread(
                lambda: orjson.Fragment(
                    orjson.dumps(prompt_logprobs(prompt, self._vocabulary, count))
                )
            )
        return fields

    def _usage(self) -> _Json:
        details = {"completion_tokens_details": {"reasoning_tokens": self._turn.reasoning_tokens}}
        return usage(self._turn.generation, self._turn.completion_tokens) | details
