"""Random adapters that PEFT itself saves, and PEFT as their oracle."""

import json
import re
import warnings
from pathlib import Path

import peft
import torch
import transformers

from tests.models.checks import EAGER, logprobs_of


def load_base(folder):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, **EAGER)


def adaptable_linears(model):
    """All but the head, routers and routed experts.

    PEFT refuses one of Mamba's, and loses Inkling's `weight_proj` as it loads an adapter.
    """
    linears = (name for name, each in model.named_modules() if type(each) is torch.nn.Linear)
    left_out = re.compile(r"\b(lm_head|router|gate|experts|mixer\.out_proj|weight_proj)\b")
    return [name for name in linears if not left_out.search(name)]


def save_adapter(base, folder, seed=0, strength=0.5, **config):
    """`base` is a folder or a hub id. Returns the adapter's folder."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(load_base(base), peft.LoraConfig(**config))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                noise = torch.randn(weight.shape, generator=generator)
                weight.data = noise * strength / weight.shape[-1] ** 0.5
        # As PEFT does by default, which would ask the hub about the base to find that out.
        model.save_pretrained(folder, save_embedding_layers="lm_head" in config["target_modules"])
    return str(folder)


def peft_oracle(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return logprobs_of(peft.PeftModel.from_pretrained(load_base(base), adapter).eval())


def edit_adapter(folder, **changes):
    path = Path(folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
