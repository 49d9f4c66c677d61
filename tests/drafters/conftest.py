from functools import cache

import pytest

from tests.drafters.cases import DRAFTERS


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a row's name to its `Drafted`, which no test may change."""
    return cache(lambda name: DRAFTERS[name](tmp_path_factory.mktemp("drafted")))
