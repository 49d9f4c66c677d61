"""The requests that a workload sends."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

from headrace.app.loadtest.datasets import Entry, Message
from headrace.app.loadtest.errors import LoadTestError
from headrace.app.loadtest.results import Workload

Body = dict[str, Any]

DEFAULT_TOKENS = 128

# Common enough to be one token each, after a space, in an English vocabulary.
_WORDS = (  # noqa: SIM905
    "air back bank bird boat book box car child city cloud day door earth end eye face farm field "
    "fire fish food game glass gold green hand head hill home house idea land light line map mind "
    "moon music name night paper park part plan rain river road rock room sea ship snow song star "
    "stone story sun table time town tree wall water week wind wood word work world year"
).split()


class Bodies:
    def __init__(self, workload: Workload, model: str, entries: Sequence[Entry] = ()) -> None:
        if workload.endpoint == "chat" and any(isinstance(e.prompt, list) for e in entries):
            raise LoadTestError("the dataset holds token ids, which chat cannot take")
        self._workload = workload
        self._entries = cycle(entries) if entries else None
        self._random = random.Random(workload.seed)
        # Optional fields are sent only when they matter: not every server knows them all.
        self._common: Body = {"model": model, "stream": workload.stream}
        if workload.stream:
            self._common["stream_options"] = {"include_usage": True}
        if workload.n > 1:
            self._common["n"] = workload.n
        if workload.ignore_eos:
            self._common["ignore_eos"] = True
        self._common |= workload.extra_body

    def series(self) -> Iterator[Body]:
        """Endless. Each series has a prefix of its own, so none gains from an earlier one."""
        return map(self._body, self._entries or self._synthetic())

    def _synthetic(self) -> Iterator[Entry]:
        workload = self._workload
        as_ids = workload.token_ids and workload.endpoint == "completions"
        ids = range(workload.vocab_size // 32, workload.vocab_size)  # the lowest are often special
        pieces: Sequence[Any] = ids if as_ids else _WORDS
        prefix = self._random.choices(pieces, k=workload.prefix_tokens)
        while True:
            prompt = prefix + self._random.choices(pieces, k=workload.input_tokens or 0)
            yield Entry(prompt if as_ids else " ".join(prompt))

    def _body(self, entry: Entry) -> Body:
        length = self._workload.output_tokens or entry.max_tokens or DEFAULT_TOKENS
        body = {**self._common, "max_tokens": length}
        if self._workload.endpoint == "chat":
            body["messages"] = entry.messages or [{"role": "user", "content": entry.prompt}]
        else:
            body["prompt"] = entry.prompt or "\n\n".join(map(_text, entry.messages or ()))
        return body


def _text(message: Message) -> str:
    content = message["content"] or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
