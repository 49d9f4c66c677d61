"""An embedder's default prompt goes before every text, as in sentence-transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.app.live import LiveServer
from tests.app.test_scoring import close, post, scores
from tests.models.checks import start
from tests.models.test_embeddings import save_encoder, save_modules, save_prompt

PROMPT, TEXTS = "query: ", ["which cat?", "a dog"]


def save_embedder(folder, include_prompt):
    """Returns the vectors of `TEXTS`."""
    model = save_encoder(folder)
    pooling = {"pooling_mode": "mean", "include_prompt": include_prompt}
    save_modules(folder, Pooling=pooling, Normalize={})
    save_prompt(folder, PROMPT)
    tokenizer, first = transformers.AutoTokenizer.from_pretrained(folder), len(PROMPT)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(PROMPT + text)]))[0][0] for text in TEXTS]
    return [F.normalize(each[0 if include_prompt else first :].mean(0), dim=0) for each in states]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_in_python(tmp_path, include_prompt):
    wanted = save_embedder(tmp_path, include_prompt)
    with start(tmp_path, max_num_batched_tokens=512) as engine:
        np.testing.assert_allclose(engine.embed(TEXTS), np.stack(wanted), atol=1e-4)


def test_over_http(tmp_path):
    first, second = save_embedder(tmp_path, include_prompt=True)
    with LiveServer(str(tmp_path), dtype="float32") as server:
        assert post(server, "/v1/embeddings", input=TEXTS)["data"][0]["embedding"] == close(first)
        assert scores(server, queries=TEXTS[0], documents=TEXTS[1]) == close([first @ second])
