import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a byte-level tokenizer and a chat template."""
    from tests.tiny import save_llama

    folder = tmp_path_factory.mktemp("tiny-llama")
    save_llama(folder)
    return str(folder)
