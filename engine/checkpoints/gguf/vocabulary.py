"""The tokenizer that a GGUF file describes, built so that it splits text as llama.cpp does."""

import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from headrace.engine.checkpoints.gguf.container import Header

_SPACE = "▁"  # as SentencePiece writes one
_MARKER = re.compile(r"<.+>")
_TEMPLATE = re.compile(r"tokenizer\.chat_template(\.|$)")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{others}|{_BLANKS}"


def _cased_words(digits: str, ending: str = "", *, apart: str = "", trail: str = r"\r\n/") -> str:
    """Letters of the class `apart` make runs of their own. `trail` sticks to punctuation."""
    upper, lower = (f"[{own}&&[^{apart}]]" if apart else own for own in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    words = f"{apart}+|{words}" if apart else words
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trail}]*|{_BLANKS}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo granite-docling mellum trillion": _Splitting((_GPT2,)),
        "smollm refact starcoder command-r minerva-7b": _Splitting((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": _Splitting(
            (_words("{1,3}"),), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": _Splitting((_words("{1,3}"),)),
        "glm4 glm5": _Splitting((_words("{1,3}"),), whole_words=True),
        "deepseek-v3 joyai-llm": _Splitting(_DEEPSEEK),
        "kimi-k2": _Splitting(
            (_cased_words("{1,3}", f"{_CONTRACTION}?", apart=r"\p{Han}", trail=r"\r\n"),),
            whole_words=True,
        ),
        "qwen2 deepseek-r1-qwen megrez stablelm2": _Splitting((_words(""),)),
        "qwen35": _Splitting((_words("", r"\p{L}\p{M}"),)),
        "tekken pixtral": _Splitting((_cased_words(""),), whole_words=True, adds_bos=True),
        "gpt-4o llama4 kanana2": _Splitting((_cased_words("{1,3}", f"{_CONTRACTION}?"),)),
        "inkling2": _Splitting((_cased_words("{1,3}", f"{_CONTRACTION}?"),), whole_words=True),
    }.items()
    for name in names.split()
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for one EOS, where generation_config.json may have listed several.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "[EOS]", "[EOT]"),  # DeepSeek's, and Kimi's two
}
# Files of fine-tuned Gemma 3 often have these as ordinary tokens, which no text would then become.
_CONTROLS = {*_ENDS, "<start_of_turn>"}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self.kind: str = self._get("model", "none")
        self.tokens: list[str] = self._get("tokens", [])
        stated = self._get("token_type", [TokenType.NORMAL] * len(self.tokens))
        self._types: list[int] = [
            TokenType.CONTROL if token in _CONTROLS else kind
            for token, kind in zip(self.tokens, stated, strict=False)
        ]

    def check(self) -> None:
        """Raises if `build` is going to, at little cost."""
        hint = "name the original model with --tokenizer"
        if self.kind not in ("gpt2", "llama", "gemma4"):
            raise self._header.error(f"has a tokenizer of the unknown kind {self.kind!r}: {hint}")
        if self.kind == "gpt2" and (pre := self._get("pre", "default")) not in _SPLITTINGS:
            raise self._header.error(f"has the unknown pre-tokenizer {pre!r}: {hint}")
        needed = "scores" if self.kind == "llama" else "merges"
        for key in ("tokens", needed):
            if not isinstance(self._get(key), list):
                raise self._header.error(f"has no tokenizer.ggml.{key}: {hint}")
        for key in ("token_type", "scores"):
            if (count := len(self._get(key, self.tokens))) != len(self.tokens):
                raise self._header.error(
                    f"has {len(self.tokens)} tokens, but {count} in tokenizer.ggml.{key}"
                )

    def token_id(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None
        token_id = self._get(f"{role}_token_id", default)
        return token_id if token_id in range(len(self.tokens)) else None  # some write -1 for none

    def end_token_ids(self) -> list[int]:
        ends = {token: token_id for token_id, token in enumerate(self.tokens) if token in _ENDS}
        if "<|return|>" in ends:  # in harmony, <|end|> closes a message within a reply
            ends.pop("<|end|>", None)
        stated = (self.token_id(role) for role in ("eos", "eot", "eom"))
        return sorted({*ends.values(), *(i for i in stated if i is not None)})

    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json would hold."""
        metadata, prefix = self._header.metadata, "tokenizer.chat_template"
        ids = {key: self.token_id(role) for key, role in _ROLES.items()}
        # transformers makes a special token of any that has a role, and some files' BOS is a comma.
        roles = {
            key: self.tokens[i]
            for key, i in ids.items()
            if i is not None
            and (self._types[i] != TokenType.NORMAL or _MARKER.fullmatch(self.tokens[i]))
        }
        bos = roles.get("bos_token") if self._adds_bos() else None
        stored = {k: _with_bos(v, bos) for k, v in metadata.items() if _TEMPLATE.match(k)}
        named = {k[len(prefix) + 1 :]: v for k, v in stored.items() if k.startswith(f"{prefix}.")}
        default = stored.get(prefix)
        templates = named | {"default": default} if default and named else named or default
        return {**roles, "chat_template": templates}

    def build(self) -> Tokenizer:
        self.check()
        # The converter pads the list to the rows of the embedding.
        count = len(self.tokens)
        while count and self.tokens[count - 1] == f"[PAD{count - 1}]":
            count -= 1
        ids = {token: token_id for token_id, token in enumerate(self.tokens[:count])}
        tokenizer = self._byte_level(ids) if self.kind == "gpt2" else self._sentencepiece(ids)
        tokenizer.add_tokens(self._added_tokens())
        tokenizer.post_processor = self._framing()
        return tokenizer

    def _get(self, key: str, default: Any = None) -> Any:
        return self._header.metadata.get(f"tokenizer.ggml.{key}", default)

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        splitting = _SPLITTINGS[self._get("pre")]
        model = models.BPE(ids, self._stored_merges(ids), ignore_merges=splitting.whole_words)
        tokenizer = Tokenizer(model)
        if self._get("normalizer.nfc"):
            tokenizer.normalizer = normalizers.NFC()
        steps = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = splitters.Sequence([*steps, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        merges = self._merges_by_score(ids) if self.kind == "llama" else self._stored_merges(ids)
        unknown = self.token_id("unknown")
        name = None if unknown is None else self.tokens[unknown]
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=name, byte_fallback=True))
        escaping: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", self.kind == "llama"):
            escaping = [normalizers.Prepend(_SPACE), *escaping]
            decoding = [*decoding, decoders.Strip(" ", left=1)]
        tokenizer.normalizer = normalizers.Sequence(escaping)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _stored_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Without those that name no token, which the library would refuse."""
        pairs = (merge.partition(" ") for merge in self._get("merges"))
        return [(a, b) for a, _, b in pairs if a + b in ids and a in ids and b in ids]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the best score.

        Runs of spaces share one score, and then the leftmost pair wins, which is to extend the
        longest run. A file made without tokenizer.model has one score for all, in ranked order.
        """
        scores = self._get("scores")
        normal = [(t, i) for t, i in ids.items() if self._types[i] == TokenType.NORMAL]
        if len({scores[i] for _, i in normal}) == 1:
            scores = range(0, -len(scores), -1)
        ranked = sorted(
            (-scores[i], -cut, token[:cut], token[cut:])
            for token, i in normal
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        return [(left, right) for _, _, left, right in ranked]

    def _added_tokens(self) -> list[AddedToken]:
        """Phi-3's markers take the white space that follows them, which the file cannot say."""
        architecture = self._header.metadata.get("general.architecture")
        strips = self.kind == "llama" and architecture == "phi3"
        whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        return [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self.tokens, self._types, strict=True)
            if kind in whole
        ]

    def _adds_bos(self) -> bool:
        usual = self.kind != "gpt2" or _SPLITTINGS[self._get("pre")].adds_bos
        return bool(self._get("add_bos_token", usual)) or self.kind == "gemma4"

    def _framing(self) -> processors.PostProcessor | None:
        wanted = {"bos": self._adds_bos(), "eos": self._get("add_eos_token")}
        ids = {role: self.token_id(role) for role, added in wanted.items() if added}
        frame = [
            {"id": role, "ids": [token_id], "tokens": [self.tokens[token_id]]}
            for role, token_id in ids.items()
            if token_id is not None
        ]
        before, after = ([role] * (ids.get(role) is not None) for role in wanted)
        single, second = ([*before, text, *after] for text in ("$A", "$B"))
        return processors.TemplateProcessing(single, single + second, frame) if frame else None


def _with_bos(template: str, bos: str | None) -> str:
    """llama.cpp adds BOS to a chat itself, so Unsloth's export takes it out of the template."""
    if not (template and bos) or "bos_token" in template or bos in template:
        return template
    return "{{ bos_token }}" + template
