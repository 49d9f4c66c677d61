"""Finding GGUF files on disk and on the hub, and refusing those that cannot run."""

import io
import json
import random
import shutil
import struct
import zipfile

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from headrace.app.process.announce import ready_message
from headrace.app.rpc.tokenizer_bundle import bundle_tokenizer
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.checkpoints.gguf.naming import models_among, nearest_to_default, with_tag
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.models import loader
from headrace.engine.options import EngineOptions
from tests.app.live import LiveServer
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    load,
    logprobs_of,
    prompts,
    refusal,
    save_model,
    start,
)
from tests.models.gguf_files import convert
from tests.tiny import EOS

ONES = np.ones(64, np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def file(model):
    return convert(model, "llama")


@pytest.fixture
def refused(monkeypatch):
    """As `refusal`, which must come before any weight is packed."""
    monkeypatch.setattr(ReferenceBackend, "pack", lambda *_, **__: pytest.fail("too late"))
    return lambda model, **options: refusal(model, backend="reference", **options)


def write_splits(file, folder, stem="m"):
    folder.mkdir(exist_ok=True)
    file.write(folder / f"{stem}.gguf", split_max_tensors=8)
    return sorted(folder.glob(f"{stem}-*.gguf"))


def test_any_split_or_their_folder_names_the_model(file, model, tmp_path):
    first, _, last = write_splits(file, tmp_path)
    (tmp_path / "mmproj-F16.gguf").touch()
    assert load(last).info.folder == load(tmp_path).info.folder == first
    with start(last) as engine:
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


def test_a_file_needs_no_suffix(file, tmp_path):
    assert load(file.write(tmp_path / "sha256-0123")).info.model_type == "llama"


def test_a_folder_of_several_needs_a_tag(file, tmp_path, folder):
    for name in ("m-Q8_0.gguf", "m-F16.gguf"):
        file.write(tmp_path / name)
    assert "so name one: m-F16.gguf, m-Q8_0.gguf" in refusal(tmp_path)
    assert load(f"{tmp_path}:f16").info.folder.name == "m-F16.gguf"
    file.write(folder / "m.gguf")
    assert load(folder).info.folder == folder  # safetensors come first


def test_splits_that_do_not_belong_together(file, tmp_path, refused):
    first, second, third = write_splits(file, tmp_path)
    assert "is split 1 of 3, which its name must say" in refused(shutil.copy(first, tmp_path / "x"))
    other = write_splits(file.changed(tensors={"more": ONES}), tmp_path / "other")
    shutil.copy(other[2], third)
    assert "is from a set of 21 tensors, but these have 22" in refused(first)
    shutil.copy(second, third)
    assert "00003-of-00003.gguf is split 2 of 3" in refused(first)
    second.unlink()
    assert refused(first) == f"{second} is missing"


def test_a_file_cut_anywhere(file, tmp_path, refused):
    whole = file.write(path := tmp_path / "m.gguf").read_bytes()
    header = gguf.GGUFReader(path).data_offset
    for size in [*range(30), *range(30, header, 97), header, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert "cut short" in refused(path), size


def test_a_damaged_header_loads_or_is_refused_in_one_line(file, tmp_path):
    whole = file.write(path := tmp_path / "m.gguf").read_bytes()
    header, generator = gguf.GGUFReader(path).data_offset, random.Random(0)
    refusals = []
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.randrange(header)] = generator.choice([0, 1, 10, 127, 255])
        path.write_bytes(damaged)
        try:
            Tokenizer(load(path).info.folder)
        except StartupError as error:
            refusals.append(str(error))
    assert len(refusals) > 40
    assert all(line.isprintable() and str(path) in line for line in refusals)


def test_what_is_not_a_gguf_file(file, tmp_path, refused):
    path = tmp_path / "m.gguf"
    assert refused(path) == f"{path} is missing"
    path.write_text("version https://git-lfs.example/spec/v1\n")
    assert "is not a GGUF file: it starts with b'vers'" in refused(path)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 9, 0, 0))
    assert "version 9" in refused(path)
    assert "big-endian" in refused(file.write(path, endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architecture": "mamba"}, "has the architecture 'mamba', and GGUF is read only for"),
        ({"metadata": {"general.type": "adapter"}}, "is not a language model"),
        ({"metadata": {".block_count": ...}}, "has no llama.block_count"),
        ({"metadata": {".block_count": 3}}, "has no tensor named blk.2.attn_norm.weight"),
        ({"metadata": {".block_count": 1}}, "has the tensor 'blk.1.attn_k.weight', which"),
        ({"metadata": {".block_count": 1 << 30}}, "has 21 tensors for 1073741824 layers"),
        ({"metadata": {".attention.head_count_kv": [2, 1]}}, "head_count_kv = [2, 1], which"),
        (
            {"metadata": {".attention.head_count_kv": 4}},
            "blk.0.attn_k.weight in the shape [32, 64]",
        ),
        ({"metadata": {".attention.causal": False}}, "llama.attention.causal = False"),
        ({"metadata": {".attention.temperature_scale": 0.5}}, "temperature_scale = 0.5"),
        ({"metadata": {".novelty": False}}, """'{"ignored_gguf_settings": ["novelty"]}'"""),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": ["a"]}}, "['a'], which is of the wrong"),
        ({"metadata": {".rope.scaling.type": "new"}}, "rope.scaling.type = 'new'"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "unknown pre-tokenizer 'new': name the"),
        ({"metadata": {"tokenizer.ggml.pre": ...}}, "unknown pre-tokenizer 'default'"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer of the unknown kind 'rwkv'"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "259 tokens, but 1 in"),
        ({"tensors": {"blk.1.ffn_down.weight": ...}}, "no tensor named blk.1.ffn_down.weight"),
        ({"tensors": {"blk.1.ffn_down.shift": ONES}}, "'blk.1.ffn_down.shift', which its model"),
        ({"tensors": {"rope_freqs.weight": ONES}}, "has 64 values in rope_freqs, and not 8"),
        ({"tensors": {"output_norm.weight": ONES.astype(np.int32)}}, "type I32, which cannot be"),
    ],
)
def test_refusal(file, tmp_path, refused, changes, complaint):
    assert complaint in refused(file.changed(**changes).write(tmp_path / "m.gguf"))


def test_a_type_or_an_offset_that_cannot_be(file, tmp_path, refused):
    file.write(path := tmp_path / "m.gguf")
    *_, kind, offset = gguf.GGUFReader(path, "r+").tensors[1].field.parts
    offset[0] = 32
    assert "is corrupt: 'token_embd.weight' runs into" in refused(path)
    kind[0] = 200
    assert "in the type 200, which cannot be read" in refused(path)


def test_options_reach_the_files_settings(file, tmp_path, tiny_llama):
    stated = {"general.sampling.temp": 0.7, "tokenizer.ggml.pre": "new", ".novelty": 1}
    stated |= {"tokenizer.ggml.suppress_tokens": [*range(4, 259)], ".not_set": 0}
    path = file.changed(stated).write(tmp_path / "m.gguf")
    overrides = {"max_position_embeddings": 99, "ignored_gguf_settings": ["novelty"]}
    with start(path, tokenizer=str(tiny_llama), hf_overrides=overrides) as engine:
        assert engine.info.sampling_defaults["temperature"] == 0.7
        assert engine.info.context_length == 99
        assert max(engine.generate(prompts()[:1], GREEDY)[0].outputs[0].token_ids) < 4
        with pytest.raises(InvalidRequestError, match="neither a reranker nor an embedding"):
            engine.rerank("a", ["b"])


def test_a_router_gets_the_tokenizer_in_transformers_files(file, tmp_path):
    own = Tokenizer(file.write(tmp_path / "m.gguf"))
    data = b"".join(piece.data for piece in bundle_tokenizer(own, {EOS, 0}))
    zipfile.ZipFile(io.BytesIO(data)).extractall(folder := tmp_path / "bundle")
    theirs = Tokenizer(folder)
    assert theirs.encode("é <|im_end|>") == own.encode("é <|im_end|>")
    assert theirs.pretrained.chat_template == own.pretrained.chat_template
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, EOS]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("f16", "m.f16.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("Q4_K_M", "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"),
        ("UD-Q4_K_M", "my-m-UD-Q4_K_M.gguf"),
        ("q8_0", "m_q8_0.gguf"),
    ],
)
def test_a_tag_is_a_whole_word(tag, chosen):
    names = ["mmproj-F16.gguf", "m-BF16.gguf", "m.f16.gguf", "m-Q6_K_L.gguf", "m-Q6_K.gguf"]
    names += ["my-m-UD-Q4_K_M.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf", "m_q8_0.gguf"]
    assert with_tag(models_among(names), tag)[0] == chosen


@pytest.fixture
def gguf_hub(hub, file, folder):
    """With a config.json but no safetensors, as many such repositories are."""
    (folder / "model.safetensors").unlink()
    file.write(folder / "m-Q8_0.gguf")
    write_splits(file, folder / "Q4_K_M", "m-Q4_K_M")
    hub.lists = True
    return hub


def test_a_tag_fetches_its_splits_alone_and_once(gguf_hub, model, monkeypatch, capsys):
    with start("owner/model:q4_k_m") as engine:
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))
    assert gguf_hub.downloaded == [f"m-Q4_K_M-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert "00003-of-00003.gguf (3 of 3)" in capsys.readouterr().err

    first = engine.info.folder
    first.with_name(gguf_hub.downloaded[1]).unlink()  # as if it had been interrupted
    assert load("owner/model:Q4_K_M").info.folder == first
    gguf_hub.asked.clear()
    assert load("owner/model:Q4_K_M").info.folder == first
    assert gguf_hub.asked == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("owner/model").info.folder == first
    assert "cannot be reached" in refusal("owner/model:Q8_0")


def test_without_a_tag(gguf_hub, folder, tiny_llama):
    assert "Q4_K_M" in load("owner/model").info.folder.name
    shutil.rmtree(folder / "Q4_K_M")
    assert load("owner/model").info.folder.name == "m-Q8_0.gguf"
    shutil.copy(f"{tiny_llama}/model.safetensors", folder)
    assert load("owner/model").info.folder.is_dir()


def test_without_q4_k_m_the_nearest_is_served_and_named(gguf_hub, file, folder):
    shutil.rmtree(folder / "Q4_K_M")
    file.write(folder / "m-BF16.gguf")
    gguf_hub.busy = 429
    with LiveServer("owner/model") as server:
        assert "  file      m-Q8_0.gguf\n" in ready_message(server.service)
    assert gguf_hub.downloaded == ["m-Q8_0.gguf"]
    assert gguf_hub.refused >= 2  # the listing, and the header


@pytest.mark.parametrize(
    "kinds",
    ["Q4_K_S Q4_0 Q5_K_M", "Q5_K_M Q3_K_M Q2_K Q8_0", "UD-Q4_K_XL IQ1_S Q6_K", "f16 F32 odd"],
)
def test_the_first_of_these_is_nearest_to_q4_k_m(kinds):
    names = [f"m-{kind}.gguf" for kind in kinds.split()]
    assert nearest_to_default(sorted(names)) == names[:1]


def test_a_revision_and_a_download_dir(gguf_hub, file, tmp_path):
    gguf_hub.tagged = tmp_path / "tagged"
    write_splits(file.changed({".context_length": 77}), gguf_hub.tagged, "old-Q8_0")
    info = load("owner/model:Q8_0", revision="v1", download_dir=tmp_path / "here").info
    assert info.context_length == 77
    assert info.folder.is_relative_to(tmp_path / "here")


def test_a_mirror_without_a_listing_serves_a_file_by_name(gguf_hub):
    gguf_hub.lists = False
    assert "name one as owner/model/FILE.gguf" in refusal("owner/model:Q8_0")
    assert load("owner/model/m-Q8_0.gguf").info.folder.name == "m-Q8_0.gguf"
    assert refusal("owner/model/other.gguf") == "owner/model has no other.gguf"


def test_the_hub_is_spared_a_download_that_cannot_run(gguf_hub, file, folder, monkeypatch):
    assert "no GGUF file of the kind Q2_K: it has Q4_K_M/m-" in refusal("owner/model:Q2_K")
    long_header = {"general.description": "x" * 3_000_000}
    file.changed(long_header, architecture="mamba").write(folder / "m-Q8_0.gguf")
    assert "owner/model/m-Q8_0.gguf has the architecture 'mamba'" in refusal("owner/model:Q8_0")
    assert "past the model's context" in refusal("owner/model:Q4_K_M", max_model_len=2049)
    monkeypatch.setattr(loader, "available_memory", lambda: 1000)
    assert "not enough memory" in refusal("owner/model:Q4_K_M")
    next(folder.glob("Q4_K_M/*00003-of*")).unlink()
    assert "has no Q4_K_M/m-Q4_K_M-00003-of-00003.gguf" in refusal("owner/model:Q4_K_M")
    assert "is gated" in refusal("owner/gated/m.gguf")
    assert gguf_hub.downloaded == []


def test_a_type_that_cannot_be_read_names_a_file_that_can(gguf_hub, file, folder):
    def write(name, kind):
        reader = gguf.GGUFReader(file.write(folder / name), "r+")
        reader.tensors[1].field.parts[-2][0] = kind
        reader.data.flush()

    shutil.rmtree(folder / "Q4_K_M")
    write("m-Q2_0.gguf", 42)
    write("m-Q4_K_M.gguf", gguf.GGMLQuantizationType.I32)  # nearer by its name, and no better
    for tag, kind in (("Q2_0", 42), ("Q4_K_M", "I32")):
        advice = f"in the type {kind}, which cannot be read: use owner/model/m-Q8_0.gguf"
        assert refusal(f"owner/model:{tag}").endswith(advice)
    assert gguf_hub.downloaded == []
    gguf_hub.lists = False
    assert refusal("owner/model/m-Q2_0.gguf").endswith("which cannot be read")


def test_ropes_divisors_are_read_ahead_of_the_download(gguf_hub, file, folder):
    divisors = np.arange(1, 9, dtype=np.float32)
    write_splits(file.changed(tensors={"rope_freqs.weight": divisors}), folder, "m-F32")
    checkpoint = loader.open_checkpoint(EngineOptions(model="owner/model:F32"))
    assert checkpoint.config["rope_parameters"]["long_factor"] == divisors.tolist()
    assert gguf_hub.downloaded == []


def test_a_model_may_be_named_after_its_importance_matrix():
    model = "NEO-Imatrix-Q4_K_M.gguf"
    assert models_among([model, "NEO.imatrix.gguf", "imatrix_unsloth.gguf"]) == [model]
