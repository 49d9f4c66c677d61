"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from engine.errors import InvalidRequestError, StartupError


class Tokenizer:
    """Safe to use from several threads. `encode` releases the GIL while it works."""

    def __init__(self, folder: Path) -> None:
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        except (OSError, ValueError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"the model's tokenizer cannot be loaded: {cause}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            (encoding,) = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except TypeError as error:  # how the library meets a lone surrogate
            raise InvalidRequestError("the text is not valid Unicode", "prompt") from error
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text
