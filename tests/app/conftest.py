from contextlib import ExitStack

import pytest

from tests.app.live import LiveServer


@pytest.fixture(scope="session")
def tiny_server(tiny_llama):
    """The tiny random Llama, served as "tiny" with default settings. Shared: leave it as found."""
    with LiveServer(tiny_llama, served_model_name="tiny") as server:
        yield server


@pytest.fixture(scope="session")
def smol_server():
    """SmolLM2-135M-Instruct, served as "smol", for when the model must say something."""
    from tests.tiny import SMOL

    with LiveServer(SMOL, served_model_name="smol") as server:
        yield server


@pytest.fixture
def serve(tiny_llama):
    """Starts servers that last for one test: `serve(max_num_seqs=1)`, or `serve(folder)`."""
    with ExitStack() as servers:
        yield lambda model=tiny_llama, **flags: servers.enter_context(LiveServer(model, **flags))


@pytest.fixture
def ledger(tiny_llama):
    """A model for `serve` that counts its work, can be held in a step, and fails on demand."""
    from tests.engine.ledger import Ledger

    return Ledger(tiny_llama)
