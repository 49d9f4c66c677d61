import shutil

import pytest

from tests.lora.adapters import save_adapter

CONFIGS = {
    "all": {},
    "attention": {"r": 16, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "patterns": {
        "target_modules": r".*\.(k_proj|up_proj|down_proj)|lm_head",
        "rank_pattern": {r"layers\.1\.mlp\.up_proj": 19, "up_proj": 1},
        "alpha_pattern": {"down_proj": 2.5},
    },
}


@pytest.fixture(scope="session")
def adapters(tiny_llama, tmp_path_factory):
    """Folders by name, side by side in one folder. Shared: leave them as they are."""
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(tiny_llama, root / name, seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }


@pytest.fixture
def adapter(adapters, tmp_path):
    """A copy of "all" to change."""
    return shutil.copytree(adapters["all"], tmp_path / "adapter")
