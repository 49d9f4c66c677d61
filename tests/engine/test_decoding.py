"""The public API on a tiny Llama, against transformers."""

import asyncio
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import Engine, InvalidRequestError, SamplingParams, StartupError
from tests.tiny import EOS, save_llama

PROMPT = list(range(40, 61))


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, dtype="float32", kv_cache_tokens=4096) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)

    def generate(**options):
        rows = model.generate(torch.tensor([PROMPT]), **options)[:, len(PROMPT) :].tolist()
        return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]

    return generate


def run(engine, **params):
    return engine.generate([PROMPT], SamplingParams(**{"max_tokens": 12} | params))[0].outputs


def test_importing_headrace_does_not_import_torch():
    code = "import sys; from headrace import SamplingParams; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_repetition_penalty_matches_transformers(engine, oracle):
    (output,) = run(engine, temperature=0, repetition_penalty=1.8, max_tokens=40)
    assert [output.token_ids] == oracle(repetition_penalty=1.8, max_new_tokens=40)
    assert output.token_ids != run(engine, temperature=0, max_tokens=40)[0].token_ids


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -0.5])
@pytest.mark.parametrize(("width", "n"), [(2, 2), (5, 3)])
def test_beams_match_transformers(tmp_path_factory, width, n, length_penalty):
    folder = tmp_path_factory.mktemp("beams")
    endings = [EOS, *range(100, 112)]  # so that hypotheses end at many lengths
    model = save_llama(folder, seed=width, eos_token_id=endings)
    rows = model.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=n,
        length_penalty=length_penalty,
        early_stopping=False,
        max_new_tokens=14,
    )[:, len(PROMPT) :].tolist()
    ends = [next((i + 1 for i, t in enumerate(row) if t in endings), None) for row in rows]
    engine = Engine(str(folder), dtype="float32", kv_cache_tokens=1024)
    search = {"use_beam_search": True, "length_penalty": length_penalty, "max_tokens": 14}
    outputs = run(engine, n=n, best_of=width, **search)
    assert [o.token_ids for o in outputs] == [r[:end] for r, end in zip(rows, ends, strict=True)]


async def test_beams_stream_early_and_add_up(engine):
    params = SamplingParams(n=2, use_beam_search=True, max_tokens=40, logprobs=2, stop="zz")
    (whole,) = await (await engine.submit([PROMPT], params)).results()
    merged, early = {}, ""
    generation = await engine.submit([PROMPT], params)
    async for piece in generation:
        early += piece.text if generation.ended_at is None else ""
        if merged.setdefault(piece.index, piece) is not piece:
            merged[piece.index].extend(piece)
    assert early
    assert [merged[i].text for i in range(2)] == [output.text for output in whole.outputs]
    assert [merged[i].token_ids for i in range(2)] == [o.token_ids for o in whole.outputs]


def test_beams_report_the_models_own_logprobs_under_a_bias(engine):
    (beam,) = run(engine, use_beam_search=True, best_of=3, logprobs=2, logit_bias={70: 3})
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=2)
    scores = engine.generate([PROMPT + beam.token_ids], scoring)[0].prompt.logprobs[len(PROMPT) :]
    assert 70 in beam.token_ids
    for ours, theirs in zip(beam.logprobs, scores, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]


def test_best_of_keeps_the_likeliest_of_the_same_samples(engine):
    everyone = run(engine, n=6, seed=1, logprobs=0)
    everyone.sort(key=lambda o: -sum(s.logprob for s in o.logprobs) / len(o.logprobs))
    best = run(engine, n=2, best_of=6, seed=1)
    assert [(o.index, o.text, o.logprobs) for o in best] == [
        (i, everyone[i].text, None) for i in range(2)
    ]


def test_endings(engine):
    eager = {"logit_bias": {EOS: 100}}
    (ended,) = run(engine, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([EOS], "", "stop")
    assert len(run(engine, min_tokens=5, **eager)[0].token_ids) == 6
    assert run(engine, ignore_eos=True, **eager)[0].token_ids == [EOS] * 12
    shown = run(engine, ignore_eos=True, skip_special_tokens=False, max_tokens=2, **eager)
    assert shown[0].text == "<|im_end|><|im_end|>"
    (stopped,) = run(engine, logit_bias={70: 100}, stop_token_ids=[70])
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("", "stop", 70)


def test_truncation_keeps_the_end_of_the_prompt(engine):
    params = SamplingParams(max_tokens=1, truncate_prompt_tokens=4)
    assert engine.generate([PROMPT], params)[0].prompt.token_ids == PROMPT[-4:]


async def test_streaming_and_the_blocking_call_agree_inside_an_event_loop(engine):
    params = SamplingParams(seed=2, max_tokens=9)
    pieces = [piece.text async for piece in engine.stream("Hello", params)]
    await engine.idle()
    await asyncio.sleep(0)
    assert len(pieces) > 1
    assert "".join(pieces) == engine.generate("Hello", params)[0].text


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": -2},
        {"n": 0},
        {"best_of": 1, "n": 2},
        {"stop": [""]},
        {"logit_bias": {1: float("inf")}},
        {"min_tokens": 3, "max_tokens": 2},
        {"top_p": 0.5, "use_beam_search": True},
        {"length_penalty": 2},
    ],
)
def test_bad_parameters_are_named(params):
    with pytest.raises(InvalidRequestError) as error:
        SamplingParams(**params)
    assert error.value.param == next(iter(params))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_tokens": 1 << 40}, "not enough memory"),
        ({"max_model_len": 1 << 20}, "past the model's context"),
        ({"max_num_seqs": 0}, "max_num_seqs must be above 0"),
        ({"dtype": "int3"}, "dtype must be one of"),
    ],
)
def test_bad_options_are_explained(tiny_llama, options, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(tiny_llama, **options)
