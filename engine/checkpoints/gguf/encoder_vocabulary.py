"""The tokenizers of encoders in GGUF: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from headrace.engine.checkpoints.gguf.container import Header
from headrace.engine.checkpoints.gguf.vocabulary import Vocabulary

_WORD_START = "▁"
# For each kind, the markers' ids in a file that names none.
_USUAL_IDS = {
    "bert": {"unknown": 100, "bos": 101, "eos": 102, "padding": 0},
    "t5": {"unknown": 3, "bos": 0, "eos": 2, "padding": 1},
}
_BERTS_ROLES = {"bos": "cls", "eos": "seperator"}  # spelled as the files have it


def read_vocabulary(header: Header) -> Vocabulary:
    """The vocabulary of any file, be it an encoder's or a decoder's."""
    is_bert = header.metadata.get("general.architecture") == "bert"
    is_own = is_bert and header.metadata.get("tokenizer.ggml.model") in _USUAL_IDS
    return EncoderVocabulary(header) if is_own else Vocabulary(header)


class EncoderVocabulary(Vocabulary):
    def check(self) -> None:
        count = len(self.tokens)
        lists = (self._types, self._get("scores", ())) if self.kind == "t5" else (self._types,)
        lacks_marker = None in map(self.token_id, ("unknown", "bos", "eos"))
        if lacks_marker or any(len(each) != count for each in lists):
            raise self._header.error(
                "has an incomplete tokenizer: name the original model with --tokenizer"
            )

    def token_id(self, role: str) -> int | None:
        names = (_BERTS_ROLES.get(role), role)
        stated = (self._get(f"{name}_token_id") for name in names if name)
        token_id = next((i for i in stated if i is not None), _USUAL_IDS[self.kind].get(role))
        return token_id if token_id in range(len(self.tokens)) else None

    def build(self) -> Tokenizer:
        self.check()
        tokenizer = self._wordpiece() if self.kind == "bert" else self._unigram()
        tokenizer.add_tokens(self._added_tokens())
        tokenizer.post_processor = processors.BertProcessing(*map(self._marker, ("eos", "bos")))
        return tokenizer

    def _marker(self, role: str) -> tuple[str, int]:
        token_id = self.token_id(role)
        assert token_id is not None
        return self.tokens[token_id], token_id

    def _wordpiece(self) -> Tokenizer:
        """The file marks the pieces that start a word, where BERT marks those that continue one."""

        def restored(token: str, kind: int) -> str:
            if token.startswith(_WORD_START):
                return token.removeprefix(_WORD_START)
            return f"##{token}" if kind == TokenType.NORMAL else token

        ids = {token: i for i, token in enumerate(map(restored, self.tokens, self._types))}
        _, unknown = self._marker("unknown")
        unk_token = restored(self.tokens[unknown], self._types[unknown])
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unk_token))
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=self._get("normalizer.lowercase", True),
            strip_accents=self._get("normalizer.strip_accents"),
        )
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def _unigram(self) -> Tokenizer:
        pieces = list(zip(self.tokens, self._get("scores"), strict=True))
        tokenizer = Tokenizer(models.Unigram(pieces, self.token_id("unknown")))
        steps: list[normalizers.Normalizer] = []
        if table := self._get("precompiled_charsmap"):
            steps.append(normalizers.Precompiled(bytes(byte & 0xFF for byte in table)))
        if self._get("remove_extra_whitespaces", True):
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
        tokenizer.normalizer = normalizers.Sequence(steps)
        prefix = "always" if self._get("add_space_prefix", True) else "never"
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=prefix)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=prefix)
        return tokenizer
