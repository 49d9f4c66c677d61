import pytest

from tests.app.test_scoring import save_classifier
from tests.models.test_embeddings import save_encoder
from tests.tiny import save_llama


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Of two different decoders, an embedder and a reranker."""
    made = {name: tmp_path_factory.mktemp(name) for name in ("chat", "other", "embed", "rank")}
    save_llama(made["chat"])
    save_llama(made["other"], seed=1)
    save_encoder(made["embed"])
    save_classifier(made["rank"])
    return {name: str(folder) for name, folder in made.items()}
