import pytest
import torch

from tests.gpu.support import INTERPRETED


@pytest.fixture(autouse=True)
def _device_present():
    # Not a skip: a check that passes with no GPU would say that the backend works on one.
    if not (INTERPRETED or torch.cuda.is_available()):
        pytest.exit("torch sees no CUDA device (TRITON_INTERPRET=1 runs these tests on the CPU)", 1)
    if INTERPRETED:
        from tests.gpu import interpreter

        interpreter.act_like_a_gpu()


@pytest.fixture(autouse=True)
def _no_psutil(monkeypatch):
    """The oracle runs on the CPU, where the engine asks psutil, which a GPU image may lack."""
    for module in ("backends.base", "models.loader", "checkpoints.adapters.adapter"):
        monkeypatch.setattr(f"headrace.engine.{module}.available_memory", lambda: 1 << 30)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_llama

    folder = tmp_path_factory.mktemp("tiny-model")
    save_llama(folder, num_key_value_heads=1)  # the interpreter pays for each head
    return str(folder)
