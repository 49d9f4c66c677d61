import pytest

from tests.models.checks import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
