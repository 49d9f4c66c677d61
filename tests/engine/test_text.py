"""From tokens to text, with SmolLM2's real tokenizer."""

import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.decoding.stops import StopMatcher
from headrace.engine.params import Reasoning, SamplingParams
from tests.tiny import SMOL


@pytest.fixture(scope="module")
def tokenizer():
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        folder = Path(hf_hub_download(SMOL, name)).parent
    return Tokenizer(folder)


def detokenize(tokenizer, token_ids, before=(), **params):
    stream = Detokenizer(tokenizer, SamplingParams(**params), before)
    return [*map(stream.push, token_ids), stream.flush()]


def test_a_character_is_held_until_it_is_whole(tokenizer):
    token_ids = tokenizer.encode("🦩鱻" * 3)
    for end in range(1, len(token_ids) + 1):
        pieces = detokenize(tokenizer, token_ids[:end])
        assert "".join(pieces) == tokenizer.decode(token_ids[:end])
        assert "\ufffd" not in "".join(pieces[:-1])


def test_any_tokens_stream_to_their_whole_decoding(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        before, token_ids = ([rng.randrange(300) for _ in range(12)] for _ in range(2))
        for skip in (True, False):
            pieces = detokenize(tokenizer, token_ids, before, skip_special_tokens=skip)
            assert "".join(pieces) == tokenizer.decode(token_ids, skip_special_tokens=skip)


def match(pieces, **params):
    matcher, sent = StopMatcher(SamplingParams(**params)), ""
    for piece in pieces:
        text, stop = matcher.push(piece)
        sent += text
        if stop:
            return sent, stop
    return sent + matcher.flush(), None


THINKS = {"reasoning": Reasoning(), "stop": ["END", "\n"]}


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        ("one ENEND two", {"stop": "END"}, ("one EN", "END")),
        ("one END two", {"stop": "END", "include_stop_str_in_output": True}, ("one END", "END")),
        ("almost EN", {"stop": "END"}, ("almost EN", None)),
        ("abcd", {"stop": ["abcd", "bc"]}, ("a", "bc")),
        (" <think>END\n</think>\n\nyes END", THINKS, (" <think>END\n</think>\n\nyes ", "END")),
        ("<thing> END", THINKS, ("<thing> ", "END")),
        ("<thi", THINKS, ("<thi", None)),
        (
            "END</think>aEND",
            THINKS | {"reasoning": Reasoning(opened=True)},
            ("END</think>a", "END"),
        ),
    ],
)
def test_stops_are_found_alike_in_every_chunking(text, params, expected):
    for size in range(1, len(text) + 1):
        assert (
            match([text[at : at + size] for at in range(0, len(text), size)], **params) == expected
        )
