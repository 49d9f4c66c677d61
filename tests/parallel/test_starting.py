"""What is refused at the start, and how soon."""

import threading

import pytest
import torch

from headrace import Engine
from headrace.engine.core import startup
from headrace.engine.core.ranks import follower, leader
from headrace.engine.errors import StartupError
from tests.models.checks import edit_config, load, refusal, save_model, start
from tests.models.conftest import folder, hub  # noqa: F401
from tests.parallel import threads


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.delattr(leader, "RankProcesses")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes"),
    [(4, 2, "1, 2 or 4"), (9, 3, "1, 3 or 9"), (12, 3, "1, 3, 6 or 12"), (1, 1, "1")],
)
def test_a_size_that_cannot_work_says_which_can_before_a_download(
    no_ranks,
    hub,  # noqa: F811
    heads,
    kv_heads,
    sizes,
):
    edit_config(hub.folder, num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert refusal("owner/model", tensor_parallel_size=8).endswith(f"KV heads: use {sizes}")
    assert "config.json" in hub.downloaded
    assert "model.safetensors" not in hub.downloaded


def test_a_model_on_transformers_modules_is_refused(no_ranks, folder):  # noqa: F811
    edit_config(folder, architectures=["LlamaForSequenceClassification"])
    assert "transformers' modules" in refusal(folder, tensor_parallel_size=2)
    edit_config(folder, architectures=["OlmoForCausalLM"], model_type="olmo")
    assert "transformers' modules" in refusal(folder, tensor_parallel_size=2)


def test_a_loaded_model_is_refused(tiny_llama):
    with pytest.raises(StartupError, match="give its name or folder"):
        Engine(load(tiny_llama), tensor_parallel_size=2)


def test_ranks_take_the_gpus_from_the_chosen_one_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert leader._devices(torch.device("cuda:2"), 2) == ["cuda:2", "cuda:3"]
    with pytest.raises(StartupError, match="needs 4 GPUs from cuda:2 on, and torch sees 4"):
        leader._devices(torch.device("cuda:2"), 4)


def test_ranks_on_different_kernels_are_refused(followers, monkeypatch, tiny_llama):
    monkeypatch.setattr(follower, "describe_kernels", lambda _: "reference (torch)")
    assert "and 1 reference (torch)" in refusal(tiny_llama, tensor_parallel_size=2)


@pytest.mark.parametrize("stage", ["describe_kernels", "load_model"])
def test_a_rank_that_hangs_while_it_loads_fails_the_start(
    followers, monkeypatch, tiny_llama, stage
):
    ended, groups = threading.Event(), []

    def joined(*arguments, join=follower.RankGroup):
        groups.append(join(*arguments))
        return groups[-1]

    def hang(*_):
        assert ended.wait(20)
        for group in groups:  # a killed process closes its sockets, and a thread does not
            vars(group).clear()
        raise SystemError

    def kill(child, kill=threads._Child.kill):
        kill(child)
        ended.set()

    monkeypatch.setattr(follower, "RankGroup", joined)
    monkeypatch.setattr(follower, stage, hang)
    monkeypatch.setattr(threads._Child, "kill", kill)
    monkeypatch.setattr(leader, "_STARTING_GRACE", 0 if stage == "describe_kernels" else 1)
    cause = refusal(tiny_llama, tensor_parallel_size=2, step_timeout=0.2)
    assert cause.startswith("the wait for the other ranks to")


def test_a_rank_that_hangs_in_its_warm_up_fails_the_start(followers, monkeypatch, tiny_llama):
    ended, kill = threading.Event(), threads._Child.kill

    def hang(*_):
        assert ended.wait(20)
        raise SystemError

    monkeypatch.setattr(startup, "calibrate", hang)
    monkeypatch.setattr(threads._Child, "kill", lambda child: kill(child) or ended.set())
    monkeypatch.setattr(leader, "_WARM_UP_GRACE", 0)
    cause = refusal(tiny_llama, tensor_parallel_size=2, step_timeout=0.2)
    assert cause.startswith("the ranks' warm-up has been running")


def test_ranks_end_when_the_tiers_cannot_start(followers, monkeypatch, tiny_llama):
    killed, kill = [], threads._Child.kill
    monkeypatch.setattr(threads._Child, "kill", lambda child: killed.append(kill(child)))
    with pytest.raises(StartupError, match="less than one block") as _held:  # as a REPL holds it
        start(tiny_llama, tensor_parallel_size=2, kv_offload_gib=1e-6)
    assert killed


@pytest.mark.slow
def test_the_weights_are_downloaded_once(followers, hub):  # noqa: F811
    start("owner/model", tensor_parallel_size=4).close()
    assert hub.downloaded.count("model.safetensors") == 1


@pytest.mark.slow
def test_a_wrong_weight_gets_the_line_that_one_rank_gives(tmp_path):
    save_model(tmp_path, "llama")
    edit_config(tmp_path, intermediate_size=96)
    assert refusal(tmp_path, tensor_parallel_size=2) == refusal(tmp_path)
