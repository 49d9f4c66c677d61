"""What holds for every row of `DRAFTERS`."""

import pytest

from tests.drafters.cases import DRAFTERS, MOSTLY_SLOW
from tests.drafters.checks import assert_drafts_match, assert_same_answers


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_drafts_are_the_oracles(saved, name):
    assert_drafts_match(saved(name).start(), saved(name).oracle)


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_on_the_reference_backend(saved, name):
    assert_drafts_match(saved(name).start("reference"), saved(name).oracle)


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_answers_keep_their_bits(saved, name):
    assert_same_answers(saved(name), dtype="bfloat16")
