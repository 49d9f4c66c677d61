import pytest

from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from tests.gpu.support import needs_fp8, tuned
from tests.tiers.moving import assert_blocks_can_move

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("kind", ["auto", pytest.param("fp8", marks=needs_fp8)])
def test_a_block_comes_back_with_the_same_bits(tiny_model, kind):
    options = {"kv_cache_dtype": kind, "enforce_eager": True, "kv_cache_tokens": 256}
    model = load_model(EngineOptions(model=tiny_model), tuned(**options))
    with Engine(model, max_model_len=64, max_num_seqs=1, **options) as engine:
        assert_blocks_can_move(engine)
