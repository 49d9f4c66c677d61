"""Fill in the middle: the prompt that asks a code model for the text between two others."""

from dataclasses import dataclass

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError

_PREFIX, _SUFFIX = "prefix", "suffix"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite
    (
        "<\uff5cfim▁begin\uff5c>",
        _PREFIX,
        "<\uff5cfim▁hole\uff5c>",
        _SUFFIX,
        "<\uff5cfim▁end\uff5c>",
    ),
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
# A middle may end with one of these, which a chat model does not count as EOS.
_ENDINGS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "▁<EOT>",
)


@dataclass(frozen=True)
class Infill:
    tokenizer: Tokenizer
    layout: tuple[str, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill":
        for layout in _LAYOUTS:
            markers = set(layout) - {_PREFIX, _SUFFIX}
            if all(tokenizer.backend.token_to_id(marker) is not None for marker in markers):
                return cls(tokenizer, layout)
        message = "suffix needs a model whose tokenizer has fill-in-the-middle tokens"
        raise InvalidRequestError(message, "suffix")

    @property
    def end_token_ids(self) -> list[int]:
        ids = map(self.tokenizer.backend.token_to_id, _ENDINGS)
        return [token_id for token_id in ids if token_id is not None]

    def prompt(self, prefix: str | list[int], suffix: str, *, add_bos: bool) -> list[int]:
        tokenizer, texts = self.tokenizer, {_PREFIX: prefix, _SUFFIX: suffix}
        first = tokenizer.encode("a")[:1]
        ids = first if add_bos and first == [tokenizer.pretrained.bos_token_id] else []
        for piece in self.layout:
            if (text := texts.get(piece)) is None:
                ids.append(tokenizer.pretrained.convert_tokens_to_ids(piece))
            elif isinstance(text, str):
                ids += tokenizer.encode(text, add_special_tokens=False)
            else:
                ids += text
        return ids
