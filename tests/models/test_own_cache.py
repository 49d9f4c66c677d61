"""Decoders that paged attention would get wrong, on their own modules and their own cache."""

from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from headrace.app.process.announce import ready_message
from headrace.engine.backends.select import select_backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.frontend.engine import Engine
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.models.fallback import cache_strategy, own_cache, packing
from headrace.engine.models.fallback.cache_strategy import Feeder
from headrace.engine.models.fallback.own_cache import OwnCacheDecoder
from headrace.engine.models.fallback.states import StateCache, size_of
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.app.live import LiveServer
from tests.engine.ledger import FixedCost
from tests.models.checks import (
    CHUNK,
    GREEDY,
    assert_agrees,
    errors,
    load,
    logprobs_of,
    prompts,
    random_ids,
    refusal,
    save_model,
    start,
)
from tests.tiny import SIZES, SMOL, VOCAB, save_tokenizer, sharpen

pytestmark = pytest.mark.usefixtures("without_blocks")

PLAIN = {"num_key_value_heads": ...}
UNLIMITED = PLAIN | {"max_position_embeddings": ...}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
INKLING = EXPERTS | {
    "unpadded_vocab_size": VOCAB,
    "num_hidden_layers": 3,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
    "head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 11,
    "n_routed_experts": 4,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 2,
    "intermediate_size": ...,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
GROUPED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
INDEXER = {"indexer_n_heads": 8, "indexer_head_dim": 32, "indexer_budget": 16, "hc_lowrank": 8}
CASES = {
    "gemma2": {"head_dim": 16, "sliding_window": 11, "attn_logit_softcapping": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": UNLIMITED | {"num_attention_heads": ..., "intermediate_size": ...},
    "bloom": UNLIMITED,
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "head_dim": 16},
    "deepseek_v3": LATENT | GROUPED | EXPERTS | {"v_head_dim": 12, "num_key_value_heads": 4},
    "qwen4_text": DELTA | INDEXER,
    "inkling2_loop_text": INKLING | {"mlp_up_softcap": 2.0},  # not the tuned kernels' cap
    "qwen3_5_text": DELTA | {"linear_conv_kernel_dim": 3},  # which the tuned kernels do not take
}
MORE_CASES = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_chunk_size": 16},
    "rwkv": PLAIN | {"max_position_embeddings": ..., "context_length": 128},  # a cache of lists
    "openai-gpt": PLAIN,  # no cache at all
}


def assert_matches(engine, model):
    """Several sequences in each step, and prompts in chunks."""
    with engine:
        assert isinstance(engine.core.runner.model, OwnCacheDecoder)
        for result in engine.generate(prompts(), GREEDY):
            assert_agrees(result, logprobs_of(model))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    return folder, save_model(folder, "lfm2", **CASES["lfm2"])


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each pass through the modules took."""
    counts, feed = [], Feeder.feed
    monkeypatch.setattr(Feeder, "feed", lambda s, i, *a: counts.append(len(i)) or feed(s, i, *a))
    return counts


@pytest.mark.parametrize(
    "model_type", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_CASES)]
)
def test_matches_transformers(tmp_path, model_type):
    model = save_model(tmp_path, model_type, **(CASES | MORE_CASES)[model_type])
    engine = start(tmp_path)
    assert "float32" not in engine.info.path
    assert ("no cache" in engine.info.path) == (model_type == "openai-gpt")
    assert_matches(engine, model)


def test_on_each_backend(hybrid, backend):
    assert_matches(start(hybrid[0], backend), hybrid[1])


def test_bfloat16_weights(tmp_path):
    model = save_model(tmp_path, "qwen3_5_text", **CASES["qwen3_5_text"])
    model.bfloat16().save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    with start(tmp_path, dtype="bfloat16") as engine:
        distances, _ = errors(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))
        assert engine.info.path.endswith("bit-for-bit answers")  # packed, and with its cache
    assert 0 < distances.mean() < 0.04


@pytest.mark.parametrize(
    ("model_type", "vision"),
    [
        ("qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("llama4", {"num_hidden_layers": 1, "projector_input_dim": 8, "projector_output_dim": 8}),
    ],
)
def test_the_text_model_of_a_vision_wrapper(tmp_path, model_type, vision):
    text, vision = SIZES | CASES[f"{model_type}_text"], vision | {"hidden_size": 32}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = sharpen(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    engine = start(tmp_path)
    kept = engine.core.runner.model._model.model.modules()
    assert not [module for module in kept if type(module).__name__.endswith("VisionModel")]
    assert_matches(engine, model)


def test_longrope_is_recomputed_where_its_factors_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    rope |= {"original_max_position_embeddings": 12, "factor": 2.0}
    model = save_model(tmp_path, "olmo", rope_parameters=rope)
    with start(tmp_path) as engine:
        (output,) = engine.generate([ids := random_ids(9)], GREEDY)[0].outputs
    for sampled in output.logprobs:
        wanted = logprobs_of(model)(ids, 0)[-1, sampled.token_id].item()
        assert sampled.logprob == pytest.approx(wanted, abs=1e-3)
        ids = [*ids, sampled.token_id]


@pytest.mark.parametrize("length", [9, 16])  # a fork inside a block, and at the end of one
def test_choices_fork_a_state_and_compute_no_token_twice(hybrid, fed, length):
    with start(hybrid[0]) as engine:
        fed.clear()
        params = replace(GREEDY, n=3, temperature=1.0, seed=0, max_tokens=20)
        (result,) = engine.generate([random_ids(length)], params)
    assert sum(fed) == length + 3 * 19
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    for output in result.outputs:
        distances, _ = errors(replace(result, outputs=[output]), logprobs_of(hybrid[1]))
        assert distances.max() < 1e-3


def test_a_beam_search(hybrid):
    prompt, (folder, model) = random_ids(13), hybrid
    beams = SamplingParams(n=3, use_beam_search=True, max_tokens=8, ignore_eos=True)
    with start(folder) as engine:
        (result,) = engine.generate([prompt], beams)
    stock = model.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=8
    )
    assert [output.token_ids for output in result.outputs] == stock[:, len(prompt) :].tolist()


def test_preemption(hybrid):
    with start(hybrid[0], kv_cache_tokens=160) as engine:
        inputs = [random_ids(10, seed) for seed in range(2)]
        for result in engine.generate(inputs, replace(GREEDY, max_tokens=90)):
            assert_agrees(result, logprobs_of(hybrid[1]))
        assert engine.stats().preemptions


async def test_a_session_keeps_its_state_between_turns(hybrid, fed):
    history, params = [], replace(GREEDY, prompt_logprobs=None)
    with start(hybrid[0]) as engine:
        fed.clear()
        session = await engine.sessions.create()
        for turn in random_ids(20), random_ids(5, seed=1):
            await (await engine.sessions.append(session.id, turn, Caller())).results()
            (result,) = await (
                await engine.sessions.generate(session.id, params, Caller())
            ).results()
            history += turn + result.outputs[0].token_ids
    wanted = logprobs_of(hybrid[1])(history[:-1], 0)[-8:].max(-1).values.tolist()
    assert [token.logprob for token in result.outputs[0].logprobs] == pytest.approx(
        wanted, abs=1e-3
    )
    assert sum(fed) <= len(history) + 2


def test_a_lost_state_is_computed_again(hybrid, monkeypatch):
    monkeypatch.setattr(StateCache, "put", lambda *_: None)
    assert_matches(start(hybrid[0]), hybrid[1])


@pytest.mark.parametrize("model_type", ["mamba", "lfm2"])
def test_the_states_never_outgrow_the_cache(tmp_path, monkeypatch, model_type):
    """Short sequences each have a whole recurrent state, and forks each a copy of the prompt's."""
    save_model(tmp_path, model_type, **CASES[model_type])
    held, put = [], StateCache.put
    monkeypatch.setattr(
        StateCache, "put", lambda s, *a: put(s, *a) or held.append(size_of(s._states))
    )
    params = SamplingParams(max_tokens=3, ignore_eos=True, seed=0)
    with start(tmp_path, kv_cache_tokens=512) as engine:
        engine.generate([random_ids(2, seed) for seed in range(16)], params)
        engine.generate([random_ids(100)], replace(params, n=8))
    assert 0 < max(held) <= engine.limits.cache_bytes


async def test_a_sessions_history_is_never_computed_in_one_step(hybrid, fed):
    """Other requests leave their states behind, and then take the session's very blocks."""
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    with start(hybrid[0], kv_cache_tokens=256) as engine:
        session = await engine.sessions.create()
        await (await engine.sessions.append(session.id, random_ids(90), Caller())).results()
        fed.clear()
        for length, n in (60, 2), (70, 2), (200, 1):
            prompts = [Prompt(random_ids(length))]
            await (await engine.submit(prompts, replace(params, n=n), Caller())).results()
            await (await engine.sessions.generate(session.id, params, Caller())).results()
    assert max(fed) == CHUNK


def test_a_prompt_that_resumes_token_by_token_leaves_a_stream_its_steps(tmp_path, monkeypatch):
    save_model(tmp_path, "mamba", **CASES["mamba"])
    monkeypatch.setattr(own_cache, "choose_feeder", lambda m, _, h: Feeder(m, h, chunks=False))
    steps, forward = [], OwnCacheDecoder.forward

    def record(model, embeddings, batch):
        if len(batch.host.starts) == 3 and batch.host.positions[1] > 0:
            steps.append(len(embeddings) - 1)
        return forward(model, embeddings, batch)

    with start(tmp_path, max_stall=0.05) as engine:
        engine.core.scheduler.cost = FixedCost(step=0.011, token=0.0001)
        monkeypatch.setattr(OwnCacheDecoder, "forward", record)
        engine.generate([[7], random_ids(60)], SamplingParams(max_tokens=30, ignore_eos=True))
    assert max(steps[1:]) == 3  # passes of 11 ms, beside the stream's own


def test_chunks_shrink_so_that_attention_holds_few_scores(hybrid, monkeypatch):
    monkeypatch.setattr(cache_strategy, "_MOST_SCORES", 4 * 100 * 5)
    model, sizes = load(hybrid[0]), []
    model._model.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: sizes.append(ids[0].numel())
    )
    model._feeder.feed(torch.tensor(random_ids(100)), 0, None)
    assert sizes == [5] * 20


def test_weights_that_stay_in_float32_are_counted(tmp_path, monkeypatch):
    model = save_model(tmp_path, "llama4_text", **CASES["llama4_text"])
    experts = sum(w.nbytes for name, w in model.named_parameters() if ".experts." in name)
    monkeypatch.setattr(packing, "available_memory", lambda: experts)
    assert "MiB of weights in float32" in refusal(tmp_path)


def test_the_ready_message_names_the_path_and_chat_works(hybrid):
    with LiveServer(str(hybrid[0])) as server:
        message = ready_message(server.service)
        turns = [{"role": "user", "content": "Hello"}]
        body = {"messages": turns, "max_tokens": 4, "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body).json()
    assert "its own modules and cache, because it has conv layers" in message
    assert "no batching, prefix cache, speculation" in message
    assert reply["usage"]["completion_tokens"] == 4


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    save_model(tmp_path, "bert", **PLAIN)
    with pytest.raises(StartupError, match="cannot be served: its attention is not causal"):
        load(tmp_path)


@pytest.mark.slow
def test_trained_weights_in_bfloat16_pass_the_trials():
    """SmolLM2 has a faster path, but its activations have the outliers that random ones lack."""
    options = EngineOptions(model=SMOL)
    checkpoint, backend = Checkpoint(options), select_backend(options)
    kind, config = transformers.LlamaForCausalLM, checkpoint.pretrained_config()
    with torch.no_grad():
        model = OwnCacheDecoder(kind, config, checkpoint, backend, None, "this is a test")
    assert model.info.path.endswith("bit-for-bit answers")
    with Engine(model, kv_cache_tokens=1024, max_num_batched_tokens=64) as engine:
        (result,) = engine.generate([" ".join(topics["objects"].split()[:100])], GREEDY)
    stock = kind.from_pretrained(checkpoint.folder, dtype=torch.float32)
    distances, _ = errors(result, logprobs_of(stock))
    print(f"{SMOL} on its own cache: {distances.mean():.4f} mean, {distances.max():.4f} most")
    assert distances.mean() < 0.04
