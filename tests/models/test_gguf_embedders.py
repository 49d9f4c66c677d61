"""Embedding models in GGUF files, against transformers on the same weights."""

import string

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from gguf import PoolingType, TokenType

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError
from tests.models.checks import refusal, save_model, start
from tests.models.gguf_files import File, convert
from tests.models.test_embeddings import save_encoder

MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [*string.ascii_lowercase, "cat", "Cat", "##s", "##at", "##fe", "##a", "?", "猫"]
TEXTS = ["Cats? A café cat", "猫 zzz [SEP] hat"]
POOLS = {PoolingType.MEAN: lambda hidden: hidden.mean(0), PoolingType.CLS: lambda hidden: hidden[0]}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The model, and a file as llama.cpp's converter writes it, with its matrices in Q8_0."""
    model = save_encoder(tmp_path_factory.mktemp("bert"), intermediate_size=96)
    marked = [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in PIECES]
    kinds = [int(TokenType.CONTROL)] * len(MARKERS) + [int(TokenType.NORMAL)] * len(PIECES)
    metadata = {
        ".block_count": 2,
        ".context_length": 128,
        ".embedding_length": 64,
        ".feed_forward_length": 96,
        ".attention.head_count": 4,
        ".attention.layer_norm_epsilon": 1e-12,
        ".attention.causal": False,
        ".classifier.output_labels": ["LABEL_0"],
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": MARKERS + marked,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.unknown_token_id": 1,
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.seperator_token_id": 3,
    }
    file, names = File("bert", metadata), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    for ours, weight in model.state_dict().items():
        if name := not ours.startswith("pooler") and names.get_name(ours, (".weight", ".bias")):
            file.tensors[name] = values = weight.numpy()
            if values.ndim == 2 and name.startswith("blk"):
                kind = gguf.GGMLQuantizationType.Q8_0
                file.tensors[name] = (blocks := gguf.quants.quantize(values, kind)), kind
                values[:] = gguf.quants.dequantize(blocks, kind)
    return model, file


@pytest.mark.parametrize(
    ("pooling", "lowercase"), [(PoolingType.MEAN, True), (PoolingType.CLS, False)]
)
def test_a_bert_file_embeds_and_scores(bert, tmp_path, pooling, lowercase):
    model, file = bert
    changes = {".pooling_type": int(pooling), "tokenizer.ggml.normalizer.lowercase": lowercase}
    vocabulary = {token: token_id for token_id, token in enumerate(MARKERS + PIECES)}
    tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=lowercase)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)]))[0][0] for text in TEXTS]
    wanted = [F.normalize(POOLS[pooling](hidden), dim=0) for hidden in states]
    path = file.changed(changes).write(tmp_path / "bert.gguf")
    with start(path, max_num_batched_tokens=512) as engine:
        np.testing.assert_allclose(engine.embed(TEXTS), np.stack(wanted), atol=1e-4)
        (ranked,) = engine.rerank(TEXTS[0], TEXTS[1:])
        assert ranked.score == pytest.approx(float(wanted[0] @ wanted[1]), abs=1e-4)
        assert not engine.info.warnings


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({".pooling_type": int(PoolingType.RANK)}, {}, "bert.pooling_type = 4"),
        ({"tokenizer.ggml.unknown_token_id": ...}, {}, "incomplete tokenizer"),
        ({".attention.novelty": 3}, {}, "bert.attention.novelty = 3"),
        ({}, {"position_embd.weight": ...}, "no tensor named position_embd.weight"),
        ({}, {"blk.1.ffn_up.bias": ...}, "no tensor named blk.1.ffn_up.bias"),
    ],
)
def test_a_bert_file_that_cannot_run_says_why(bert, tmp_path, metadata, tensors, cause):
    assert cause in refusal(bert[1].changed(metadata, tensors).write(tmp_path / "bert.gguf"))


def test_a_unigram_vocabulary_splits_as_xlm_roberta_does(tmp_path):
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = {"▁": -3.0, "▁c": -2.0, "at": -2.0, "▁cat": -5.0, "s": -1.0, "▁a": -1.0}
    scored = dict.fromkeys(markers, 0.0) | pieces
    metadata = {
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": list(scored),
        "tokenizer.ggml.scores": list(scored.values()),
        "tokenizer.ggml.token_type": [3, 3, 3, 2] + [1] * len(pieces),
    }
    tokenizer, text = Tokenizer(File("bert", metadata).write(tmp_path / "a.gguf")), "a  cats 猫"
    theirs = transformers.XLMRobertaTokenizer(list(scored.items()))
    assert tokenizer.encode(text) == theirs.encode(text)


def test_a_decoder_scores_if_its_file_pools(tmp_path):
    model = save_model(tmp_path, "qwen3", head_dim=16)
    file = convert(model, "qwen3")
    with start(file.write(tmp_path / "chat.gguf")) as engine:
        with pytest.raises(InvalidRequestError, match="neither a reranker nor an embedding"):
            engine.rerank(TEXTS[0], TEXTS[1:])
        ids = [torch.tensor([engine.tokenizer.encode(text)]) for text in TEXTS]
    with torch.no_grad():
        wanted = F.cosine_similarity(*(model.model(each)[0][:, -1] for each in ids))
    pooled = file.changed({".pooling_type": int(PoolingType.LAST)})
    with start(pooled.write(tmp_path / "embedder.gguf")) as engine:
        assert engine.rerank(TEXTS[0], TEXTS[1:])[0].score == pytest.approx(float(wanted), abs=1e-4)
