"""Reading a server's reply: when its tokens came, how many, and whether it was whole."""

from typing import Any

import orjson

_LONGEST_LINE = 64 << 20
_LONGEST_CAUSE = 300


class ReplyError(Exception):
    """The reply began with status 200, and then went wrong."""


class Reply:
    """Takes a whole body, or a stream of server-sent events in pieces cut anywhere."""

    def __init__(self) -> None:
        self.token_times: list[float] = []  # of each chunk that carried generated tokens
        self.finished = False
        self.input_tokens: int | None = None
        self._last_finished = 0
        # Usage is one total at the end, but llama-server reports each hypothesis as it ends:
        # in its last chunk for completions, and in a chunk without choices after it for chat.
        self._output_after_choice: dict[int, int] = {}
        self._output_with_choice: dict[int, int] = {}
        self._unended = b""

    @property
    def output_tokens(self) -> int | None:
        counts = self._output_after_choice or self._output_with_choice
        return sum(counts.values()) if counts else None

    def feed(self, piece: bytes, now: float) -> None:
        *lines, self._unended = (self._unended + piece).split(b"\n")
        if len(self._unended) > _LONGEST_LINE:
            raise ReplyError("the stream has a line of more than 64 MiB")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                if data == b"[DONE]":
                    self.finished = True
                else:
                    self.take(data, now)
            elif line.startswith(b"error:"):
                raise ReplyError(error_message(line[6:]))

    def take(self, data: bytes, now: float) -> None:
        """One JSON object: a chunk, or a reply that was not streamed."""
        try:
            event = orjson.loads(data)
            if event.get("error") or event.get("object") == "error":
                raise ReplyError(error_message(data))
            choices = event.get("choices") or ()
            for choice in choices:
                if _carries_tokens(choice):
                    self.token_times.append(now)
                if choice.get("finish_reason"):
                    self.finished, self._last_finished = True, choice.get("index", 0)
            if usage := event.get("usage"):
                self._count(usage, choices)
        except (ValueError, AttributeError, TypeError, KeyError) as error:
            raise ReplyError(f"not an OpenAI reply: {error_message(data)}") from error

    def _count(self, usage: dict[str, Any], choices: Any) -> None:
        self.input_tokens = int(usage["prompt_tokens"])
        output = int(usage["completion_tokens"])
        if len(choices) == 1:
            self._output_with_choice[choices[0].get("index", 0)] = output
        else:
            self._output_after_choice[self._last_finished] = output


def _carries_tokens(choice: dict[str, Any]) -> bool:
    """Chat's opening chunk may precede the first token, and a closing one may follow the last."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for key, value in delta.items() if key != "role"):
        return True
    # A token that ends inside a character, or a special one, has no text.
    return not delta.get("role") and not choice.get("finish_reason")


def error_message(body: bytes) -> str:
    """One short line that is safe to print, from an error in any server's layout."""
    found: Any = body.decode(errors="replace")
    try:
        found = orjson.loads(body)
        for key in ("error", "detail", "message"):
            if isinstance(found, dict):
                found = found.get(key) or found
    except orjson.JSONDecodeError:
        pass
    return printable(str(found))[:_LONGEST_CAUSE]


def printable(text: str) -> str:
    """On one line, and without the control characters that a terminal would obey."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())
