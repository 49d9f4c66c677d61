"""Which layers' experts stay on the host, for Qwen3.5-35B-A3B's sizes at 4.5 bits a weight."""

import math

import pytest

from headrace.engine.errors import StartupError
from headrace.engine.models.placement import WeightBytes, count_host_layers, room_to_work
from headrace.engine.models.registry import plan_model
from headrace.engine.options import EngineOptions

GIB = 1 << 30
PLAN = plan_model({"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144}).plan
SIZES = {t.name.format(0): math.prod(t.shape) * 9 // 16 for t in PLAN.tensors() if not t.optional}
WEIGHTS = WeightBytes.of(SIZES | {"mtp.layers.0.mlp.experts.down_proj": 5}, "model")


def layers(card_gib, host_gib=32, **options):
    card = int(0.9 * card_gib * GIB)
    return count_host_layers(PLAN, WEIGHTS, EngineOptions(**options), card, host_gib * GIB)


def test_only_the_routed_experts_of_the_decoder_can_move():
    assert round(PLAN.parameter_count / 1e9) == 35
    assert dict(WEIGHTS.experts) == dict.fromkeys(range(40), 256 * 3 * 2048 * 512 * 9 // 16)


@pytest.mark.parametrize("card_gib", [8, 12, 16, 24])
def test_as_few_layers_move_as_leave_room_for_the_context(card_gib):
    options = EngineOptions(max_model_len=32000)
    count, other = layers(card_gib, max_model_len=32000), room_to_work(PLAN, options, 32000)
    print(f"{card_gib} GiB: {count} layers on the host")
    needed = [WEIGHTS.total - WEIGHTS.on_host(moved) + other for moved in (count, count - 1)]
    assert needed[0] <= 0.9 * card_gib * GIB < needed[1]


def test_nothing_moves_if_a_short_context_fits_unless_a_longer_is_asked_for():
    assert layers(24) == 0
    assert layers(24, max_model_len=131072) > 0


def test_the_flag_decides():
    assert [layers(80, n_cpu_moe=count) for count in (0, 7, 99)] == [0, 7, 40]


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ({"card_gib": 4}, r"40 of its 40 layers .* needs 4\.\d GiB on the GPU, which has 3\.6"),
        ({"card_gib": 8, "host_gib": 8}, r"and 1\d\.\d GiB on the host, which has 8\.0"),
        ({"card_gib": 8, "n_cpu_moe": 5}, r"5 of its 40 layers .* needs 19\.\d GiB on the GPU"),
    ],
)
def test_a_model_that_fits_in_no_way_is_refused_with_the_sizes(sizes, said):
    with pytest.raises(StartupError, match=said):
        layers(**sizes)
