"""Text to token ids and back."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers import PreTrainedTokenizerFast

from headrace.engine.checkpoints.hub import TEKKEN, Repository, one_line, read_json
from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.options import EngineOptions

_THOUGHT, _REPLY = "Thought.", "Reply."  # to be found again in a rendered conversation


class Tokenizer:
    """Safe to use from several threads. `encode` releases the GIL while it works.

    `folder` may also be a GGUF file.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.pretrained: Any = _load(folder)
            self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:  # the Rust library raises nothing narrower
            message = f"the tokenizer in {folder} cannot be loaded: {one_line(error)}"
            raise StartupError(message) from error
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }

    def end_token_ids(self, chat_template: str | None = None) -> frozenset[int]:
        """EOS, and the token that ends the assistant's turn, which configurations often omit."""
        ends = {self.pretrained.eos_token_id} - {None}
        reply = {"role": "assistant", "content": _REPLY, "reasoning_content": _THOUGHT}
        try:
            text = self.pretrained.apply_chat_template(
                [{"role": "user", "content": "Ask."}, reply],
                chat_template=chat_template,
                tokenize=False,
            )
        except Exception:  # no template, or one that raises: chat reports that when it is used
            return frozenset(ends)
        before, found, after = text.rpartition(_REPLY)
        closing = after.lstrip() if found else ""
        first = self._leading_tokens(closing)
        # A token that also ends the thought ends one message of the turn, and the next the turn.
        if inner := first.keys() & self._leading_tokens(before.partition(_THOUGHT)[2]).keys():
            first = self._leading_tokens(closing.removeprefix(first[min(inner)])) or first
        return frozenset(ends | first.keys())

    def _leading_tokens(self, text: str) -> dict[int, str]:
        return {i: token for i, token in self.special_tokens.items() if text.startswith(token)}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        try:
            (encoding,) = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except TypeError as error:  # how the library meets a lone surrogate
            raise InvalidRequestError("the text is not valid Unicode", param) from error
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text

    @cached_property
    def whole_texts(self) -> list[str]:
        """By id, each ordinary token's text if no neighbour can change it; otherwise empty."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return []
        singles = [[token_id] for token_id in range(self.backend.get_vocab_size())]
        texts = self.backend.decode_batch(singles, skip_special_tokens=True)
        return ["" if "\ufffd" in text else text for text in texts]


def locate_tokenizer(options: EngineOptions) -> Path | None:
    """The folder of a tokenizer that the options put in place of the model's own."""
    if not (options.tokenizer or options.tokenizer_revision):
        return None
    name = options.tokenizer or options.model
    if Path(name).is_file():  # in GGUF
        return Path(name)
    revision = options.tokenizer_revision or (options.revision if name == options.model else None)
    return Repository(name, revision, options.download_dir).locate_tokenizer()


def is_tekken(folder: Path) -> bool:
    """Whether the tokenizer is in Mistral's own format, and no other."""
    return (folder / TEKKEN).exists() and not (folder / "tokenizer.json").exists()


def imports_torch(folder: Path) -> bool:
    """Whether loading this tokenizer does, as transformers' classes for the older formats do."""
    return not (folder.is_file() or (folder / "tokenizer.json").exists())


def tokenizer_warnings(folder: Path) -> tuple[str, ...]:
    """What the tokenizer in this folder lacks here, for the ready message."""
    if is_tekken(folder) and not (find_spec("mistral_common") or any(folder.glob("chat_templ*"))):
        return (f"{TEKKEN} has no chat template. For Mistral's own: pip install mistral-common",)
    return ()


def _load(folder: Path) -> Any:
    """tokenizer.json as it stands, which is what the model was trained with.

    AutoTokenizer takes seconds to import, and rebuilds some pipelines without their special steps.
    """
    if folder.is_file():
        return _load_gguf(folder)
    if is_tekken(folder):
        return _load_tekken(folder)
    if not (folder / "tokenizer.json").exists():
        if not any(folder.glob("vocab.*")) and not any(folder.glob("*.model")):
            raise FileNotFoundError("there is no tokenizer.json")
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
    config = read_json(folder / "config.json")
    for name in ("bos_token", "eos_token"):  # older files leave them to the tokenizer's class
        token_id = config.get(f"{name}_id")
        if getattr(pretrained, name) is None and token_id in list(pretrained.added_tokens_decoder):
            setattr(pretrained, name, pretrained.convert_ids_to_tokens(token_id))
    if pretrained.chat_template is None:
        pretrained.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return pretrained


def _load_tekken(folder: Path) -> Any:
    """Its chat template is one in the folder, or else mistral-common's, if that is installed."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    template = read_json(folder / "tokenizer_config.json").get("chat_template")
    pretrained = convert_tekken_tokenizer(str(folder / TEKKEN), template)
    pretrained.add_bos_token = True  # as mistral-common does, and the converter does not
    return pretrained


def _load_gguf(path: Path) -> Any:
    from headrace.engine.checkpoints.gguf.container import read_header  # and the gguf package
    from headrace.engine.checkpoints.gguf.encoder_vocabulary import read_vocabulary

    vocabulary = read_vocabulary(read_header(path))
    return PreTrainedTokenizerFast(tokenizer_object=vocabulary.build(), **vocabulary.settings())
