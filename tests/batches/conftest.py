from functools import partial

import pytest

from tests.app.conftest import ledger, serve  # noqa: F401


@pytest.fixture
def start(serve, tmp_path):  # noqa: F811
    """Each server that it starts has the same data folder."""
    return partial(serve, data_dir=tmp_path / "data", served_model_name="tiny")
