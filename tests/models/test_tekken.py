"""A Mistral repository whose only tokenizer is tekken.json."""

import base64
import io
import json
import zipfile
from importlib.util import find_spec

import pytest
import tokenizers

from headrace.app.rpc.tokenizer_bundle import bundle_tokenizer
from headrace.engine.checkpoints.hub import Repository
from headrace.engine.checkpoints.tokenizer import Tokenizer
from tests.lora.test_files import hub_at  # noqa: F401
from tests.models.checks import GREEDY, assert_agrees, logprobs_of, save_model, start

MARKERS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
RESERVED = 10  # ids for markers, which come before the pieces
PIECES = [bytes([byte]) for byte in range(256)] + [b"at", b"cat", b" cat", b"cut off"]


@pytest.fixture
def mistral(tmp_path):
    folder, size = tmp_path / "model", RESERVED + len(PIECES) - 1
    model = save_model(folder, "mistral", vocab_size=size)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\s+|.",
            "num_vocab_tokens": len(PIECES),
            "default_vocab_size": size,
            "default_num_special_tokens": RESERVED,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(PIECES)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": marker, "is_control": True}
            for rank, marker in enumerate(MARKERS)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder, model


def test_it_is_served_from_the_hub(mistral, tmp_path, hub_at):  # noqa: F811
    folder, model = mistral
    with hub_at(folder), start("owner/model", download_dir=tmp_path / "cache") as engine:
        (result,) = engine.generate("a cat sat", GREEDY)
        alone = Repository("owner/model", cache=tmp_path / "other").locate_tokenizer()
    pieces = [b"a", b" cat", b" ", b"s", b"at"]
    assert result.prompt.token_ids == [1, *(RESERVED + PIECES.index(each) for each in pieces)]
    assert_agrees(result, logprobs_of(model))
    assert ("mistral-common" in str(engine.warnings)) == (find_spec("mistral_common") is None)

    data = b"".join(chunk.data for chunk in bundle_tokenizer(Tokenizer(alone), [2]))
    routers = tokenizers.Tokenizer.from_buffer(
        zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json")
    )
    assert routers.encode("a cat sat").ids == result.prompt.token_ids
