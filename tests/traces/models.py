"""The tiny models that traces run on, each with its adapters."""

import re
from functools import partial

import torch

from tests.lora.adapters import save_adapter
from tests.models.checks import save_model
from tests.models.test_families import CASES
from tests.models.test_gemma4 import VARIANTS, save_gemma4
from tests.traces.generator import ADAPTERS

_NOT_ADAPTED = r"\b(lm_head|router|gate|experts|shared_expert\w*|per_layer\w*)\b"


def architectures():
    """By name, the function that saves a tiny checkpoint in a folder."""
    savers = {
        name: partial(save_model, model_type=model_type, **settings)
        for name, (model_type, settings) in CASES.items()
    }
    return savers | {f"gemma4-{name}": partial(save_gemma4, variant=name) for name in VARIANTS}


def save_with_adapters(name, folder):
    """Returns the model's folder, and the one that holds its adapters' folders."""
    model, adapters = folder / "model", folder / "adapters"
    modules = architectures()[name](model).named_modules()
    linears = [path for path, module in modules if isinstance(module, torch.nn.Linear)]
    targets = [path for path in linears if not re.search(_NOT_ADAPTED, path)]
    for seed, adapter in enumerate(ADAPTERS):
        save_adapter(model, adapters / adapter, seed, r=4 + 3 * seed, target_modules=targets)
    return model, adapters
