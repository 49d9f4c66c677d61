"""What the table of architectures cannot say of Inkling-2-Mini: its files, and its size."""

import pytest
import torch

from headrace.engine.models.footprint import Footprint
from headrace.engine.models.registry import plan_model
from tests.architectures import save_case
from tests.models.checks import refusal
from tests.models.gguf_files import convert
from tests.models.gguf_inkling import as_unsloth_writes
from tests.models.inkling import save_published
from tests.models.quantization.writers import edit_tensors
from tests.models.test_gguf import assert_right, save_writable
from tests.models.test_published_layouts import assert_tuned_and_right
from tests.tiny import VOCAB

EXPERTS = "model.llm.layers.0.mlp.experts.w13_weight"


def test_the_published_layout_in_nvfp4_and_mxfp8(tmp_path):
    assert_tuned_and_right(tmp_path, save_published(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "change", "complaint"),
    [
        ("_amax", lambda amax: amax[:-1], "_amax has the shape [4]"),
        ("_outer_scale_denominator", torch.zeros_like, "denominator gives a scale that is not"),
        ("_scale", lambda scales: torch.full_like(scales, torch.nan), "_scale gives a scale"),
    ],
)
def test_faulty_scales_are_named(tmp_path, part, change, complaint):
    save_published(tmp_path)
    edit_tensors(tmp_path, lambda own: own.update({EXPERTS + part: change(own[EXPERTS + part])}))
    assert complaint in refusal(tmp_path)


def test_unsloths_gguf_with_padded_tables(tmp_path):
    model = save_writable(tmp_path, "inkling2", vocab_size=VOCAB + 5)
    file = as_unsloth_writes(convert(model))
    head = torch.from_numpy(file.tensors["output.weight"])
    file.tensors["output.weight"] = torch.cat([head, 9 * head[:5]]).numpy()
    assert_right(file.write(tmp_path / "m.gguf"), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"loop_layer_index_end": 4}, {"loop_num_passes": 1}, {"num_hidden_layers": 6}],
    ids=["one-block", "one-pass", "the-last-layers"],
)
def test_other_loops(tmp_path, changes):
    kinds = ["hybrid", "hybrid_sliding"] * 4
    kinds = kinds[: changes.get("num_hidden_layers", 7)]
    assert_tuned_and_right(tmp_path, save_case(tmp_path, "inkling2", **changes, layer_types=kinds))


@pytest.mark.parametrize(
    ("loop", "complaint"),
    [({"is_varloop": True}, "is_varloop"), ({"core_end": 17}, "whole blocks of 6")],
)
def test_a_loop_that_would_be_run_wrongly_is_refused(loop, complaint):
    with pytest.raises(ValueError, match=complaint):
        plan_model({"model_type": "inkling2_loop_text", "loop_config": loop})


def test_each_visit_of_a_layer_has_its_own_cache():
    size = Footprint.of(plan_model({"model_type": "inkling2_loop"}).plan, itemsize=2)
    assert (size.token_bytes, size.window_bytes) == (32 << 10, 160 << 20)
    assert size.state_bytes == 48 * 3 * (2 * 1024 + 2 * 2304) * 4
