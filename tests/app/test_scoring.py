"""Reranking, scores and classes over HTTP, on tiny random models against transformers."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.app.live import LiveServer
from tests.models.checks import save_model
from tests.models.test_embeddings import PLAIN, save_encoder

QUERY = "which cat?"
DOCUMENTS = ["a cat", "鱻 and a much longer text than the first", "", "dog", "a cat"]
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"


def save_classifier(folder, model_type="bert", **settings):
    """Returns transformers' logits for a text or a pair."""
    auto = transformers.AutoModelForSequenceClassification
    model = save_model(folder, model_type, auto, **PLAIN | {"num_labels": 1} | settings)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    marks = ("<|im_end|>", 2), ("<|im_start|>", 1)
    if model_type != "llama":
        kind = processors.BertProcessing if model_type == "bert" else processors.RobertaProcessing
        tokenizer.post_processor = kind(*marks)
    tokenizer.save(path)

    @torch.no_grad()
    def logits(*texts, most=128):
        tokenizer.enable_truncation(most)
        encoding = tokenizer.encode(*texts)
        types = (
            {"token_type_ids": torch.tensor([encoding.type_ids])} if model_type == "bert" else {}
        )
        return model(torch.tensor([encoding.ids]), **types).logits[0]

    return logits


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    logits = save_classifier(folder)
    with LiveServer(str(folder), dtype="float32", max_prompts=64) as server:
        yield server, logits


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def scores(server, **body):
    return [item["score"] for item in post(server, "/score", **body)["data"]]


def close(values):
    return pytest.approx([float(value) for value in values], abs=1e-4)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first_with_their_sigmoids(reranker, path):
    server, logits = reranker
    reply = post(server, path, query=QUERY, documents=DOCUMENTS[:4], top_n=3)
    wanted = {text: logits(QUERY, text).sigmoid() for text in DOCUMENTS}
    best = sorted(wanted, key=wanted.get, reverse=True)[:3]
    assert [result["document"]["text"] for result in reply["results"]] == best
    assert [DOCUMENTS[result["index"]] for result in reply["results"]] == best
    assert [result["relevance_score"] for result in reply["results"]] == close(
        map(wanted.get, best)
    )
    assert reply["usage"]["total_tokens"] == sum(len((QUERY + d).encode()) + 3 for d in wanted)


def test_documents_as_objects(reranker):
    server, logits = reranker
    body = {"query": QUERY, "documents": [{"title": "Cats", "text": "purr", "id": 7}]}
    (result,) = post(server, "/v1/rerank", **body, rank_fields=["title", "text"])["results"]
    assert result["document"] == body["documents"][0]
    assert [result["relevance_score"]] == close(logits(QUERY, "Cats\npurr").sigmoid())
    assert "document" not in post(server, "/rerank", **body, return_documents=False)["results"][0]


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("queries", "documents"), ("queries", "items")]
)
def test_one_to_one_one_to_many_and_many_to_many(reranker, names):
    server, logits = reranker
    for given, pairs in [
        (("a", "b"), ["ab"]),
        (("a", ["b", "c"]), ["ab", "ac"]),
        ((["a", "d"], ["b", "c"]), ["ab", "dc"]),
    ]:
        raw = scores(server, **dict(zip(names, given, strict=True)), use_activation=False)
        assert raw == close(logits(*pair) for pair in pairs)


@pytest.mark.parametrize(("query", "document"), [(5, 300), (300, 5), (300, 200), (70, 70)])
def test_reranking_cuts_a_long_pair_as_transformers_does(reranker, query, document):
    server, logits = reranker
    digits = "".join(map(str, range(300)))
    query, document = digits[:query], digits[-document:]
    (result,) = post(server, "/v2/rerank", query=query, documents=[document])["results"]
    assert [result["relevance_score"]] == close(logits(query, document).sigmoid())
    cut = scores(server, text_1=query, text_2=document, truncate_prompt_tokens=20)
    assert cut == close(logits(query, document, most=20).sigmoid())


def test_a_documents_limit_and_a_separator_in_the_query(reranker):
    server, logits = reranker
    found = scores(server, text_1="a<|im_end|>b", text_2="cdefg", max_tokens_per_doc=2)
    assert found == close(logits("ab", "cd").sigmoid())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("xlm-roberta", {"pad_token_id": 1}),
        ("modernbert", {"local_attention": 8}),
        ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 64}),
        ("llama", {}),
        ("llama", {"pad_token_id": None}),
    ],
)
def test_other_rerankers(serve, tmp_path, model_type, settings):
    logits = save_classifier(tmp_path, model_type, **settings)
    found = scores(serve(str(tmp_path), dtype="float32"), text_1=QUERY, text_2=DOCUMENTS)
    assert found == close(logits(QUERY, text).sigmoid() for text in DOCUMENTS)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_classes(serve, tmp_path, problem):
    labels, texts = ["no", "maybe", "yes"], ["a cat", "another text"]
    named = {"num_labels": 3, "id2label": dict(enumerate(labels)), "problem_type": problem}
    logits = save_classifier(tmp_path, **named)
    server = serve(str(tmp_path), dtype="float32")
    for text, item in zip(texts, post(server, "/classify", input=texts)["data"], strict=True):
        wanted = logits(text).sigmoid() if problem else logits(text).softmax(0)
        assert item["probs"] == close(wanted)
        assert (item["label"], item["num_classes"]) == (labels[wanted.argmax()], 3)
    assert "has 3 labels" in server.http.post("/score", json={"text_1": "a", "text_2": "b"}).text


def test_an_embedding_model_scores_by_cosine(serve, tmp_path):
    save_encoder(tmp_path)
    server, texts = serve(str(tmp_path), dtype="float32"), ["a cat", QUERY, "a cat"]
    data = post(server, "/v1/embeddings", input=[QUERY, *texts])["data"]
    query, *vectors = (np.array(item["embedding"]) for item in data)
    assert scores(server, text_1=QUERY, text_2=texts) == close(vectors @ query)


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        ("/rerank", {"documents": ["a"]}, "query", "required"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "at least one"),
        ("/rerank", {"query": "a", "documents": ["a"] * 65}, "documents", "--max-prompts"),
        ("/rerank", {"query": "a", "documents": ["a", {"t": "b"}]}, "documents[1]", "'text'"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n", "greater"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "queries", "one for each"),
        ("/score", {"text_1": [], "text_2": ["c"]}, "queries", "one for each"),
        ("/score", {"text_1": "a", "text_2": "b" * 125}, "documents", "context length is 128"),
        ("/v1/embeddings", {"input": "a"}, "model", "is a classifier"),
        ("/classify", {"input": []}, "input", "is empty"),
        ("/classify", {"input": [[5], [999]]}, "input", "outside the vocabulary"),
        ("/v1/completions", {"prompt": "a"}, "model", "not generate"),
    ],
)
def test_bad_requests(reranker, path, body, param, cause):
    reply = reranker[0].http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]


def test_a_chat_model_neither_ranks_nor_classifies(tiny_server):
    body = {"query": "a", "documents": ["b"], "input": "a"}
    for path, cause in ("/rerank", "neither a reranker"), ("/classify", "not a classifier"):
        reply = tiny_server.http.post(path, json=body)
        assert (reply.status_code, cause in reply.text) == (400, True)


@pytest.mark.slow
def test_ms_marco_has_transformers_logits(serve):
    server, query = serve(MS_MARCO, dtype="float32"), "How many people live in Berlin?"
    texts = ["Berlin has 3.7 million inhabitants.", "Grüße, 世界", "Berlin has museums. " * 200]
    folder = server.engine.info.folder
    tokenize = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenize([query] * 3, texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        theirs = model(**inputs).logits[:, 0].numpy()
    ours = scores(server, text_1=query, text_2=texts, activation=False, truncate_prompt_tokens=-1)
    print(f"{MS_MARCO}: logits {theirs}, at most {np.abs(ours - theirs).max():.2g} apart")
    assert np.abs(ours - theirs).max() < 0.01


@pytest.mark.slow
def test_sst2_tells_praise_from_blame(serve):
    server = serve("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    data = post(server, "/classify", input=["A lovely film.", "A dull film."])["data"]
    assert [item["label"] for item in data] == ["POSITIVE", "NEGATIVE"]
    assert min(max(item["probs"]) for item in data) > 0.99
