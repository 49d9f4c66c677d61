"""Replies in one form, whether they came whole, as a stream or from a batch."""

import json
from dataclasses import dataclass, field

# A stream sends these in pieces. The last holds a chat's logprobs.
_GROWING = ("token_ids", "text", "token_logprobs", "top_logprobs", "content")
_FIXED = ("finish_reason", "stop_reason", "prompt_logprobs", "embedding")


@dataclass
class Reply:
    """JSON spells a float exactly, so equal replies have equal bits."""

    status: int | None = None
    choices: dict[int, dict] = field(default_factory=dict)
    error: dict | None = None
    complete: bool = False  # False after a hang-up or a kill

    def add(self, body):
        """Takes in a whole body, or one chunk of a stream."""
        self.error = body.get("error")
        for piece in body.get("choices") or body.get("data") or ():
            choice = self.choices.setdefault(piece["index"], {name: [] for name in _GROWING})
            values = piece | (piece.get("logprobs") or {})
            for name in _GROWING:
                choice[name] += values.get(name) or ()
            choice |= {name: values[name] for name in _FIXED if values.get(name) is not None}

    def difference(self, expected):
        """Says where this first departs from `expected`. A reply that was cut off may end early."""
        if self.error or self.status not in (None, expected.status):
            return f"status {self.status} with {self.error}, not {expected.status}"
        if self.complete and self.choices.keys() != expected.choices.keys():
            return f"choices {sorted(self.choices)}, not {sorted(expected.choices)}"
        for index, choice in self.choices.items():
            for name in (*_GROWING, *_FIXED):
                got, wanted = choice.get(name), expected.choices[index].get(name)
                if not self.complete:
                    wanted = wanted[: len(got)] if name in _GROWING else got and wanted
                if got != wanted:
                    return f"choice {index}, {name}{_first_difference(got, wanted)}"
        return None


def _first_difference(got, wanted):
    if isinstance(got, list) and isinstance(wanted, list):
        for position, (ours, theirs) in enumerate(zip(got, wanted, strict=False)):
            if ours != theirs:
                return f"[{position}]: {ours!r}, not {theirs!r}"
    return f": {got!r}, not {wanted!r}"


async def receive(http, path, body, reply, most_chunks=None):
    """Fills `reply` as the answer arrives, so that it keeps what came before an interruption."""
    async with http.stream("POST", path, json=body) as response:
        reply.status = response.status_code
        if not response.headers["content-type"].startswith("text/event-stream"):
            reply.add(json.loads(await response.aread()))
            reply.complete = True
            return reply
        chunks, pending = 0, b""
        async for data in response.aiter_bytes():  # httpx would also end a line at U+0085
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line == b"data: [DONE]":
                    reply.complete = True
                elif line.startswith(b"data: "):
                    reply.add(json.loads(line[6:]))
                    if (chunks := chunks + 1) == most_chunks:
                        return reply
    assert reply.complete or reply.error, "the stream ended without [DONE]"
    return reply
