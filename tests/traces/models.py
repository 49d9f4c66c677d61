"""The tiny models that traces run on, each with its adapters."""

from tests.architectures import save_uneven
from tests.lora.adapters import adaptable_linears, save_adapter
from tests.traces.generator import ADAPTERS


def save_with_adapters(name, folder):
    """Returns the model's folder, and the one that holds its adapters' folders."""
    model, adapters = folder / "model", folder / "adapters"
    targets = adaptable_linears(save_uneven(model, name))
    for seed, adapter in enumerate(ADAPTERS):
        save_adapter(model, adapters / adapter, seed, r=4 + 3 * seed, target_modules=targets)
    return model, adapters
