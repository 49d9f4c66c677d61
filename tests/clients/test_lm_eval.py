import json

import pytest

pytestmark = pytest.mark.clients

QUESTIONS = [
    ("What is the capital of France?", ["Paris, on the Seine", "Rome, on the Tiber"]),
    ("Which animal barks?", ["A dog barks at night", "A small grey fish does"]),
    ("What do bees make?", ["They make honey and wax", "They make steel and glass"]),
    ("What colour is a clear sky?", ["It is a pale blue", "It is a deep green"]),
    ("Where does the sun rise?", ["It rises in the east", "It rises in the cellar"]),
    ("What freezes into ice?", ["Water does, when it is cold", "Sand does, when it is warm"]),
]


def ending_scores(folder, backend, arguments):
    import lm_eval

    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"q": q, "choices": c}) + "\n" for q, c in QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{q}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(backend, arguments, [task], device="cpu", bootstrap_iters=0)
    samples = results["samples"]["questions"]
    return [score for sample in samples for score, _ in sample["filtered_resps"]]


@pytest.fixture(scope="module")
def expected(tmp_path_factory, model):
    return ending_scores(
        tmp_path_factory.mktemp("hf"), "hf", {"pretrained": model, "dtype": "float32"}
    )


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_scores_are_within_002_a_token_of_the_hf_backend(url, model, expected, tmp_path, tokenizer):
    from transformers import AutoTokenizer

    arguments = {
        "model": model,
        "base_url": f"{url}/v1/completions",
        "tokenizer_backend": tokenizer,
    }
    scores = ending_scores(tmp_path, "local-completions", arguments)
    encode = AutoTokenizer.from_pretrained(model).encode
    lengths = [len(encode(f" {ending}")) for _, endings in QUESTIONS for ending in endings]
    gaps = [abs(a - b) / n for a, b, n in zip(scores, expected, lengths, strict=True)]
    print(f"per token: mean {sum(gaps) / len(gaps):.4f}, worst {max(gaps):.4f}")
    assert max(gaps) < 0.02
