"""Tokens to text as they come, holding back a character until its last byte is there."""

import copy
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.params import SamplingParams


class Detokenizer:
    __slots__ = (
        "_after_special",
        "_held",
        "_join_special",
        "_kept",
        "_skip_special",
        "_stream",
        "_tokenizer",
        "_whole_texts",
    )

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._whole_texts = tokenizer.whole_texts
        self._skip_special = params.skip_special_tokens
        markers = (params.reasoning.start, params.reasoning.end) if params.reasoning else ()
        self._kept = (*params.kept_special_tokens, *markers)
        self._join_special = not params.spaces_between_special_tokens
        self._after_special = False
        self._held: tuple[int, ...] = ()
        # The token before decides whether the first one starts with a space.
        last = list(before[-1:])
        if "\ufffd" in tokenizer.decode(last) or set(last) & tokenizer.special_tokens.keys():
            last = []
        self._stream = DecodeStream(ids=last, skip_special_tokens=False)

    def push(self, token_id: int) -> str:
        texts = self._whole_texts
        if not self._held and token_id < len(texts) and (whole := texts[token_id]):
            self._after_special = False
            return whole
        special = self._tokenizer.special_tokens.get(token_id)
        if special is not None and self._skip_special and special not in self._kept:
            return ""
        joined = self._join_special and self._after_special
        self._after_special = special is not None
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # untyped: a byte-fallback decoder took back text that it had given
            self._stream = DecodeStream(skip_special_tokens=False)
            return self.flush() + self.push(token_id)
        if text is None:
            self._held += (token_id,)
            return ""
        self._held = ()
        return special if special is not None and joined else text

    def flush(self) -> str:
        """What is held, with U+FFFD for a character that was cut off."""
        held, self._held = self._held, ()
        return self._tokenizer.decode(held) if held else ""

    def fork(self) -> "Detokenizer":
        child = copy.copy(self)
        child._stream = copy.copy(self._stream)
        return child
