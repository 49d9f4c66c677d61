from contextlib import ExitStack

import pytest

from tests.tiers.support import PARAMS, PROMPT, answer, tiered


@pytest.fixture
def open_engine(tiny_llama):
    with ExitStack() as engines:

        def open_engine(*arguments, **options):
            engine, model = tiered(tiny_llama, *arguments, **options)
            return engines.enter_context(engine), model

        yield open_engine


@pytest.fixture(scope="package")
def expected(tiny_llama):
    """The answer to `PROMPT` of an engine that computes it."""
    with tiered(tiny_llama)[0] as engine:
        return answer(engine.generate([PROMPT], PARAMS)[0])
