"""Decoders that rerank, through a chat template or by the logits of two tokens."""

import pytest
import torch
import transformers

from headrace.engine.errors import InvalidRequestError
from tests.app.live import LiveServer
from tests.app.test_scoring import DOCUMENTS, QUERY, close, scores
from tests.lora.adapters import peft_oracle, save_adapter
from tests.models.checks import refusal, save_model, start
from tests.models.test_embeddings import save_modules, save_prompt
from tests.tiny import save_tokenizer

TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }} {% endfor %}"
    "{% for m in messages if m.role == 'query' %}<|im_start|>Q: {{ m.content }}{% endfor %}"
    "{% for m in messages if m.role == 'document' %} D: {{ m.content }}<|im_end|>{% endfor %}"
)
OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def framed(query, document):
    return f"<|im_start|>Q: {query} D: {document}<|im_end|>"


def logits_of(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.no_grad()(lambda text: model(torch.tensor([tokenizer.encode(text)])).logits[0])


def yes_against_no(folder, logits):
    no_yes = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["n", "y"])
    return no_yes, lambda text: logits(text)[-1, no_yes].softmax(0)[1]


def ranked(engine, **options):
    return [each.score for each in sorted(engine.rerank(QUERY, DOCUMENTS, **options))]


@pytest.fixture
def qwen3(tmp_path):
    """The ids of "n" and "y", and transformers' probability of the second for a text."""
    return yes_against_no(tmp_path, logits_of(save_model(tmp_path, "qwen3", head_dim=16), tmp_path))


def test_the_flags_template_frames_each_pair(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    logits = logits_of(save_model(tmp_path, "qwen3", auto, head_dim=16, num_labels=1), tmp_path)
    with LiveServer(str(tmp_path), dtype="float32", chat_template=TEMPLATE) as server:

        def assert_scores(pairs, **body):
            wanted = [logits(framed(*pair)).sigmoid() for pair in pairs]
            assert scores(server, queries=QUERY, **body) == close(wanted)

        assert_scores([(QUERY, text) for text in DOCUMENTS], documents=DOCUMENTS)
        assert_scores([(QUERY, "abc")], documents="abcdef", max_tokens_per_doc=3)
        # The template's 9 tokens stay, and the longer text loses its end.
        assert_scores([(QUERY, "x" * 21)], documents="x" * 5000, truncate_prompt_tokens=40)
        for body in ({"documents": "x" * 5000}, {"documents": "x", "truncate_prompt_tokens": 9}):
            assert server.http.post("/score", json={"queries": QUERY} | body).status_code == 400


def test_vllms_overrides_score_yes_against_no(tmp_path, qwen3):
    _, score = qwen3
    with start(tmp_path, hf_overrides=OVERRIDES) as engine:
        assert engine.info.path == "tuned"
        # Its own template is one for chat, and is left alone.
        assert ranked(engine) == close(score(QUERY + text) for text in DOCUMENTS)
        wanted = [score(framed(QUERY, text)) for text in DOCUMENTS]
        assert ranked(engine, chat_template=TEMPLATE) == close(wanted)
        with pytest.raises(InvalidRequestError, match="roles query and document"):
            ranked(engine, chat_template="{{ messages[0].content }}")
    for tokens, cause in [(["n", "yes"], "'yes', which is not a token"), ("y", "must be a list")]:
        assert cause in refusal(tmp_path, hf_overrides={"classifier_from_token": tokens})


def test_an_adapter_on_the_head_changes_that_score(tmp_path, qwen3):
    adapter = save_adapter(tmp_path, tmp_path / "adapter", target_modules=["v_proj", "lm_head"])
    oracle, (no_yes, _) = peft_oracle(tmp_path, adapter), qwen3
    with start(tmp_path, hf_overrides=OVERRIDES, lora_modules={"a": adapter}) as engine:
        tables = [oracle(engine.tokenizer.encode(QUERY + text), 0).detach() for text in DOCUMENTS]
        assert ranked(engine, adapter="a") == close(t[-1, no_yes].softmax(0)[1] for t in tables)


def test_sentence_transformers_files_need_no_flag(tmp_path, qwen3):
    (no, yes), score = qwen3
    save_modules(tmp_path, LogitScore={"true_token_id": yes, "false_token_id": no})
    save_prompt(tmp_path, "Judge.")
    save_tokenizer(tmp_path, TEMPLATE)
    with start(tmp_path) as engine:
        assert ranked(engine) == close(score(f"Judge. {framed(QUERY, d)}") for d in DOCUMENTS)
