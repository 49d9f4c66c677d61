"""Lets a background stream go on after a restart, with no event twice and none left out.

The response is generated again from its seed, which gives the same text in other pieces.
"""

from collections import deque
from collections.abc import Iterable

from headrace.app.errors import ApiError
from headrace.app.openai.responses.listing import Json


class Replay:
    """Takes the events of the second run, and passes on what goes beyond those already `sent`."""

    def __init__(self, sent: Iterable[Json]) -> None:
        self._expected: deque[Json] = deque()  # with each item's deltas joined into one
        for event in sent:
            last = self._expected[-1] if self._expected else {}
            if "delta" in event and "delta" in last:
                last["delta"] += event["delta"]
                last["logprobs"] += event.get("logprobs", [])
            elif "delta" in event:
                self._expected.append(event | {"logprobs": list(event.get("logprobs", []))})
            elif event["type"] not in ("response.created", "response.queued"):
                self._expected.append(event)

    def unsent(self, event: Json) -> Json | None:
        """Returns the part of an event that is new. A known item is given its earlier ids."""
        if not self._expected:
            return event
        expected = self._expected[0]
        if event["type"] != expected["type"]:
            if event.get("delta") == "":  # it only carries logprobs
                return None
            raise _diverged()
        if "delta" in event:
            return self._unsent_delta(event, expected)
        if item := event.get("item"):
            if any(item.get(name) != expected["item"].get(name) for name in ("type", "name")):
                raise _diverged()
            item.update(
                {name: expected["item"][name] for name in ("id", "call_id") if name in item}
            )
        self._expected.popleft()
        return None

    def check_ended(self) -> None:
        if self._expected:
            raise _diverged()

    def _unsent_delta(self, event: Json, expected: Json) -> Json | None:
        text, sent, scores = event["delta"], expected["delta"], event.get("logprobs", [])
        if not (text.startswith(sent) or sent.startswith(text)):
            raise _diverged()
        rest = event | {"delta": text[len(sent) :]}
        if scores:
            rest["logprobs"] = scores[len(expected["logprobs"]) :]
        expected["delta"] = sent[len(text) :]
        del expected["logprobs"][: len(scores)]
        if not expected["delta"]:
            self._expected.popleft()
        if rest["delta"] and self._expected:
            raise _diverged()
        return rest if rest["delta"] else None


def _diverged() -> ApiError:
    message = "The server was restarted, and its model no longer gives what was already streamed."
    return ApiError(500, message, code="generation_failed")
