"""Seeds every test, fixture and module by its own name, so that none depends on what ran before."""

import random
import secrets
import sys
import zlib
from importlib.machinery import PathFinder

import numpy as np
import pytest


class Seeder:
    """A pytest plugin. It is an import hook too, because most processes never need torch."""

    def __init__(self, base):
        self._base = self._seed = base

    def seed(self, name):
        self._seed = zlib.crc32(f"{self._base} {name}".encode())
        random.seed(self._seed)
        np.random.seed(self._seed)
        # Where the engine gets a seed for a request that has none.
        secrets.randbits = random.Random(self._seed).getrandbits
        if torch := sys.modules.get("torch"):
            self._seed_torch(torch)

    def _seed_torch(self, torch):
        torch.default_generator.manual_seed(self._seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(self._seed)

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name)):
            return None
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda torch: load(torch) or self._seed_torch(torch)
        return spec

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector):
        self.seed(collector.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef, request):
        """A fixture's node is what it is shared by: a test, a module or the session."""
        self.seed(f"{request.node.nodeid} {fixturedef.argname}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item):
        self.seed(item.nodeid)


def pytest_addoption(parser):
    parser.addoption("--reseed", type=int, default=0, help="give every test other random inputs")


def pytest_configure(config):
    base = config.getoption("reseed")
    config.pluginmanager.register(seeder := Seeder(base))
    sys.meta_path.insert(0, seeder)
    if config.pluginmanager.has_plugin("hypothesispytest"):
        from hypothesis import settings

        # `derandomize` seeds each test by its own function, unless --hypothesis-seed is given.
        chosen = config.getoption("hypothesis_seed") is not None
        settings.register_profile("seeded", derandomize=not chosen, database=None, deadline=None)
        settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a byte-level tokenizer and a chat template."""
    from tests.tiny import save_llama

    folder = tmp_path_factory.mktemp("tiny-llama")
    save_llama(folder)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def _data_home_of_shared_servers(tmp_path_factory):
    """Keeps every server that has no --data-dir out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        yield


@pytest.fixture(autouse=True)
def data_home(tmp_path_factory, request):
    """Holds the default data folders of this test's own servers. It is not made beforehand."""
    home = tmp_path_factory.getbasetemp() / f"data-home-{zlib.crc32(request.node.nodeid.encode())}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(home))
        yield home / "headrace"
