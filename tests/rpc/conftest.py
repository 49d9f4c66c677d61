from contextlib import ExitStack

import pytest

from tests.rpc.live import GrpcServer

KEYS = """
[[key]]
name = "alice"
key = "alice-secret"

[[key]]
name = "bob"
key = "bob-secret"

[[key]]
name = "frugal"
key = "frugal-secret"
requests_per_minute = 1

[[key]]
name = "single"
key = "single-secret"
max_concurrent = 1
"""


@pytest.fixture(scope="package")
def server(tiny_llama):
    """Open, and shared: leave nothing running."""
    with GrpcServer(tiny_llama, served_model_name="tiny") as server:
        yield server


@pytest.fixture(scope="package")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="package")
def keyed(tiny_llama, keys_file):
    with GrpcServer(tiny_llama, keys=keys_file) as server:
        yield server


@pytest.fixture
def serve(tiny_llama):
    with ExitStack() as servers:
        yield lambda model=tiny_llama, **flags: servers.enter_context(GrpcServer(model, **flags))
