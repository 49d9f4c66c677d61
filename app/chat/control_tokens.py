"""Keeps control tokens that users type from being encoded as control tokens.

Before rendering, each one in the user's data gets a secret prefix. If any shows up in the rendered
text, the prefixes change places: the template's own tokens get them, and the text is encoded by a
copy of the tokenizer that knows control tokens only by their prefixed names.

transformers can do much the same, but it passes over dictionary keys, which tool schemas are full
of, and switches a mode on the tokenizer that other threads are using.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        """They are the special tokens, and any other added token that occurs in `markup`."""
        self._tokenizer = tokenizer
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.content.strip() and (token.special or token.content in markup)
        }
        self._secret = f"q{secrets.token_hex(12)}q"  # survives tojson, trim and capitalize
        any_token = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._token = re.compile(any_token)
        self._prefixed_or_not = re.compile(f"({self._secret})?({any_token})|{self._secret}")
        self._renamed = self._rename()  # now, since it holds the GIL for up to a second

    def disarm(self, value: Any, spare: Collection[str] = ()) -> Any:
        """A copy of JSON-like data, in which no token but those in `spare` will act as one."""
        if isinstance(value, str):
            return self._token.sub(lambda m: m[0] if m[0] in spare else self._secret + m[0], value)
        if isinstance(value, Mapping):
            return {self.disarm(key): self.disarm(item, spare) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disarm(item, spare) for item in value]
        return value

    def reveal(self, rendered: str) -> str:
        return rendered.replace(self._secret, "")

    def encode(self, rendered: str) -> list[int]:
        """Encode text that was rendered from disarmed data."""
        if self._secret not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        swapped = self._prefixed_or_not.sub(
            lambda m: (m[2] or "") if m[1] or not m[2] else self._secret + m[2], rendered
        )
        renamed, real_ids = self._renamed
        try:
            (encoding,) = renamed.encode_batch_fast([swapped], add_special_tokens=False)
        except TypeError as error:  # how the library meets a lone surrogate
            raise InvalidRequestError("the text is not valid Unicode", "prompt") from error
        return [real_ids.get(token_id, token_id) for token_id in encoding.ids]

    def _rename(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy, and the real id of each of its added tokens."""
        config = json.loads(self._tokenizer.backend.to_str())
        for token in config["added_tokens"]:
            if token["content"] in self._ids:
                token["content"] = self._secret + token["content"]
        renamed = tokenizers.Tokenizer.from_str(json.dumps(config))
        ids = renamed.get_vocab()
        return renamed, {ids[token["content"]]: token["id"] for token in config["added_tokens"]}
