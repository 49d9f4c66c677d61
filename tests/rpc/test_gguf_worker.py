"""`headrace serve` on a GGUF file, in two ranks, directly and behind the real router."""

from contextlib import ExitStack

import pytest
from gguf import GGMLQuantizationType as Type

from headrace import SamplingParams
from tests.models.checks import save_model, start
from tests.models.gguf_files import convert
from tests.rpc.fleet import free_ports, start_router, start_worker
from tests.tiny import VOCAB

MESSAGES = [{"role": "user", "content": "Héllo"}]


@pytest.mark.slow
def test_the_server_and_a_router_answer_as_the_library_does(tmp_path):
    model = save_model(tmp_path, "llama", hidden_size=128, intermediate_size=128)
    model.lm_head.weight.data[[0, 1, 2, *range(90, VOCAB)]] = 0  # so that it says only ASCII
    path = convert(model, "llama", lambda name: Type.Q8_0).write(tmp_path / "model.gguf")
    prompt = "<|im_start|>user\nHéllo<|im_end|>\n<|im_start|>assistant\n"
    with start(path) as engine:
        params = SamplingParams(temperature=0, max_tokens=6)
        (expected,) = engine.generate(prompt, params)

    port, grpc_port = free_ports(2)
    flags = ["--served-model-name", "tiny", "--grpc-trust-router", "--dtype", "float32"]
    flags += ["--kv-cache-tokens", 1024, "--tensor-parallel-size", 2]
    with ExitStack() as stack:
        worker = start_worker(path, port, grpc_port, tmp_path / "worker.log", *flags)
        stack.callback(worker.kill)
        worker.wait_for("/ready")
        router = start_router([grpc_port], tmp_path / "router.log")
        stack.callback(router.kill)
        router.wait_for("/readiness")
        for server in (worker, router):
            reply = server.client().chat.completions.create(
                model="tiny", messages=MESSAGES, temperature=0, max_tokens=6
            )
            assert reply.usage.prompt_tokens == len(expected.prompt.token_ids)
            assert reply.choices[0].message.content == expected.outputs[0].text
    assert "Q8_0" in worker.log.read_text()
