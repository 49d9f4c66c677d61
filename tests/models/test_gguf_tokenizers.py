"""Tokenizers that are built from a GGUF file's metadata."""

import itertools
import json
import random
import subprocess
import sys

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Original

from headrace.engine.checkpoints.gguf.container import read_header
from headrace.engine.checkpoints.gguf.vocabulary import Vocabulary
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.grammar import GrammarCompiler
from tests.models.gguf_files import BYTE_VOCABULARY, File
from tests.tiny import SMOL

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, _, BYTE = map(int, TokenType)
TEXT = "He'LL pay $12345 in aCafe\u0301/\n\n  我想 🦙\tx=1;<|im_end|>\r\n"


def write(folder, architecture="llama", base=BYTE_VOCABULARY, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return File(architecture, base | metadata).write(folder / "vocabulary.gguf")


def sentencepiece(folder, pieces, architecture="llama", **keys):
    """`pieces` are the ordinary tokens, with their scores."""
    fixed = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|user|>": USER_DEFINED}
    types = fixed | {f"<0x{b:02X}>": BYTE for b in range(256)} | dict.fromkeys(pieces, NORMAL)
    keys |= {"tokens": [*types], "token_type": [*types.values()]}
    keys |= {"scores": [float(pieces.get(token, 0)) for token in types]}
    return Tokenizer(write(folder, architecture, {}, **{"model": "llama"} | keys))


def pieces_of(tokenizer, text):
    return [tokenizer.backend.id_to_token(token_id) for token_id in tokenizer.encode(text)]


def test_a_real_vocabulary_gives_the_originals_tokens(tmp_path):
    original = Original.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    model, added = json.loads(original.to_str())["model"], original.get_added_tokens_decoder()
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [CONTROL if token_id in added else NORMAL for token_id in range(len(tokens))]
    merges = [" ".join(pair) for pair in model["merges"]]
    ours = Tokenizer(write(tmp_path, tokens=tokens, token_type=types, merges=merges))
    text = TEXT + "".join(random.Random(0).choices([*TEXT, *tokens[300:900]], k=5000))
    assert ours.encode(text) == original.encode(text).ids
    assert ours.decode(ours.encode(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|LL| pay| $|12345| in| aCafe|\u0301/|\n\n"),
        ("smollm", "He|'|LL| pay| $|1|2|3|4|5| in| aCafe|\u0301/|\n\n"),
        ("llama-bpe", "He|'LL| pay| $|123|45| in| aCafe|\u0301/\n\n"),
        ("qwen2", "He|'LL| pay| $|1|2|3|4|5| in| aCafe|\u0301/\n\n"),
        ("qwen35", "He|'LL| pay| $|1|2|3|4|5| in| aCafe\u0301|/\n\n"),
        ("tekken", "He|'LL| pay| $|1|2|3|4|5| in| a|Cafe\u0301|/\n\n"),
        ("glm4", "He|'LL| pay| $|123|45| in| aCafe|\u0301/\n\n"),
        ("lfm2", "He|'LL| pay| $|123|45| in| aCafe|\u0301/\n\n"),
        ("deepseek-v3", "He|'LL| pay| $|123|45| aCafe\u0301|.com| |我の|x|/\n\n"),
        ("kimi-k2", "He'LL| pay| $|123|45| a|Cafe\u0301| |我想|のx|!\n|/"),
        ("gpt-4o", "He'LL| pay| $|123|45| in| a|Cafe\u0301|/\n\n"),
    ],
)
def test_each_pre_tokenizer(tmp_path, pre, words):
    text, splitter = (
        words.replace("|", ""),
        Tokenizer(write(tmp_path, pre=pre)).backend.pre_tokenizer,
    )
    assert "|".join(text[a:b] for _, (a, b) in splitter.pre_tokenize_str(text)) == words


def test_bos_and_eos_follow_the_file_or_else_the_kind(tmp_path):
    def frame(**keys):
        return "".join(pieces_of(Tokenizer(write(tmp_path, **keys)), "a"))

    assert frame() == frame(pre="llama-bpe", add_bos_token=False) == "a"
    assert frame(pre="llama-bpe") == frame(add_bos_token=True) == "<|im_start|>a"
    assert frame(add_eos_token=True) == "a<|im_end|>"


def test_sentencepiece_joins_the_best_pair_first(tmp_path):
    generator = random.Random(0)
    words = ["".join(w) for n in (2, 3, 4) for w in itertools.product("ab▁", repeat=n)]
    scores = {word: -generator.random() for word in [*"ab▁", *generator.sample(words, 50)]}
    scores |= {"▁" * length: -1e9 for length in range(2, 7)}  # as in Llama 2

    def by_definition(text):
        symbols = list("▁" + text.replace(" ", "▁"))
        while pairs := [
            (i, a + b) for i, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in scores
        ]:
            at, token = max(pairs, key=lambda pair: scores[pair[1]])
            symbols[at : at + 2] = [token]
        return ["<s>", *symbols]

    tokenizer = sentencepiece(tmp_path, scores)
    texts = ["".join(generator.choices("ab ", k=12)) for _ in range(300)]
    for text in [*texts, *(" " * length for length in range(1, 20))]:
        assert pieces_of(tokenizer, text) == by_definition(text)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_sentencepiece_around_markers_and_unknown_characters(tmp_path):
    def pieces(*arguments, **keys):
        tokenizer = sentencepiece(tmp_path, {"▁": -2, "a": -3, "▁a": -1}, *arguments, **keys)
        GrammarCompiler(tokenizer, 300, frozenset([2]))  # raises for a decoder that it cannot read
        return " ".join(pieces_of(tokenizer, "aé<|user|> a"))

    assert pieces() == "<s> ▁a <0xC3> <0xA9> <|user|> ▁ ▁a"
    assert pieces("phi3") == "<s> ▁a <0xC3> <0xA9> <|user|> ▁a"
    gemma = "<s> a <0xC3> <0xA9> <|user|> ▁a"
    assert pieces(add_space_prefix=False) == gemma
    assert pieces(model="gemma4", merges=["▁ a"], bos_token_id=1) == gemma


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["</s>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], [0, 1, 2]),
        (["<|endoftext|>", "<|end|>", "<|user|>"], [0, 1]),
        (["[EOS]", "<|im_end|>", "<|im_user|>", "[EOT]"], [0, 1, 3]),
        (["</s>", "<\uff5cUser\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"], [0, 2]),
        (["<|return|>", "<|end|>", "<|call|>"], [0, 2]),
    ],
)
def test_end_tokens(tmp_path, tokens, ends):
    path = write(tmp_path, tokens=tokens, token_type=[CONTROL] * len(tokens), eos_token_id=0)
    assert Vocabulary(read_header(path)).end_token_ids() == ends


def test_glm_ends_at_the_tokens_that_its_file_names(tmp_path):
    tokens = ["<|endoftext|>", "<|assistant|>", "<|user|>", "<|observation|>"]
    ids = {"eos_token_id": 0, "eot_token_id": 2, "eom_token_id": 3}
    path = write(tmp_path, pre="glm4", tokens=tokens, token_type=[CONTROL] * 4, **ids)
    assert Vocabulary(read_header(path)).end_token_ids() == [0, 2, 3]


def test_named_templates(tmp_path):
    named = {"tokenizer.chat_template": "usual", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = Tokenizer(write(tmp_path, base=BYTE_VOCABULARY | named))
    assert tokenizer.pretrained.chat_template == {"default": "usual", "tool_use": "tools"}


@pytest.mark.slow
def test_the_gateway_reads_it_without_torch(tmp_path):
    code = (
        "import pathlib, sys; from headrace.engine.checkpoints.tokenizer import Tokenizer; "
        "Tokenizer(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(tmp_path)], check=True)


def test_an_ordinary_token_stays_one_when_it_is_called_bos(tmp_path):
    tokenizer = Tokenizer(write(tmp_path, bos_token_id=14, padding_token_id=15))
    assert tokenizer.decode([14, 15], skip_special_tokens=True) == ",-"


def test_turn_markers_that_are_typed_as_ordinary_are_control_tokens(tmp_path):
    tokenizer = sentencepiece(tmp_path, {"▁a": 0, "<start_of_turn>": 0, "<end_of_turn>": 0})
    start, end = tokenizer.encode("<start_of_turn><end_of_turn>", add_special_tokens=False)
    assert {start, end} <= tokenizer.special_tokens.keys()
    assert Vocabulary(read_header(tokenizer.folder)).end_token_ids() == [2, end]


@pytest.mark.parametrize("start", ["", "{{- bos_token }}", "<|im_start|>"])
def test_a_chat_starts_with_one_bos_if_the_file_adds_one(tmp_path, start):
    def chat(**keys):
        base = BYTE_VOCABULARY | {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
        pretrained = Tokenizer(write(tmp_path, base=base, **keys)).pretrained
        return pretrained.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)

    assert chat(add_bos_token=True) == "<|im_start|>a"
    assert chat(add_bos_token=False) == ("<|im_start|>a" if start else "a")
