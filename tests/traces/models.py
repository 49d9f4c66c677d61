"""The tiny models that traces run on, each with its adapters."""

from tests.architectures import save_uneven
from tests.drafters.cases import DRAFTERS
from tests.lora.adapters import adaptable_linears, load_base, save_adapter
from tests.models.image_models import save_family
from tests.traces.generator import ADAPTERS

WITH_IMAGES = {f"{family}-images": family for family in ("qwen4-exp", "gemma4")}


def save_with_adapters(name, folder):
    """Returns the model's folder, and the one that holds its adapters' folders."""
    model, adapters = folder / "model", folder / "adapters"
    if name in WITH_IMAGES:
        save_family(model, WITH_IMAGES[name])
        targets = [each for each in adaptable_linears(load_base(model)) if "vis" not in each]
    elif name in DRAFTERS:
        targets = adaptable_linears(DRAFTERS[name](folder).model)
    else:
        targets = adaptable_linears(save_uneven(model, name))
    for seed, adapter in enumerate(ADAPTERS):
        save_adapter(model, adapters / adapter, seed, r=4 + 3 * seed, target_modules=targets)
    return model, adapters
