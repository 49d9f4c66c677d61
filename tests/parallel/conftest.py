import pytest
import torch

from tests.parallel.threads import join_ranks, use_threads


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def followers(monkeypatch):
    """Ranks are threads, and this lists the runners of those after the first."""
    yield use_threads(monkeypatch)
    join_ranks()
