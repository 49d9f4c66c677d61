"""Single tokens as bytes and as text, for logprobs."""

import copy
import re
from collections.abc import Callable
from functools import cache, cached_property
from typing import Self

from headrace.engine.checkpoints.tokenizer import Tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(0x100)) - set(visible))
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.token_bytes = cache(self._token_bytes)
        self.token_text = cache(self._token_text)
        self.token_name: Callable[[int], str] = self.token_text  # stands for it in logprobs
        # Some decoders drop the space that starts a text, so a token is decoded after another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def named_by_id(self) -> Self:
        """Returns a view in which no two tokens have one name, as trainers need."""
        view = copy.copy(self)
        view.token_name = "token_id:{}".format
        return view

    @cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self._tokenizer.backend.get_vocab()))

    def _token_text(self, token_id: int) -> str:
        """With U+FFFD for a part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")

    def _token_bytes(self, token_id: int) -> bytes:
        """Exact, even for a part of a character. Empty for an id that the tokenizer lacks."""
        tokenizer = self._tokenizer
        if special := tokenizer.special_tokens.get(token_id):
            return special.encode()
        text = tokenizer.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" in text and (piece := tokenizer.backend.id_to_token(token_id)):
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
