"""Fields and flags that change an answer on another server are honoured here, or refused."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.app.chatting import ASK, CHAT
from tests.app.completing import both_ways, complete, error_of, post
from tests.drafters.checks import draft_always


def text(server, **body):
    return complete(server, **{"max_tokens": 24} | body)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("theirs", "ours", "value", "beside"),
    [
        ("repeat_penalty", "repetition_penalty", 0.2, {"repeat_last_n": -1}),
        ("no_stop_trim", "include_stop_str_in_output", True, {"stop": "b", "guided_regex": "abc"}),
        ("json_schema", "guided_json", {"enum": ["yes"]}, {}),
        ("regex", "guided_regex", "[ab]{3}", {}),
        ("grammar", "guided_grammar", 'root ::= "yes"', {}),
        ("ebnf", "guided_grammar", 'root ::= "yes"', {}),
    ],
)
def test_another_name_for_a_field_gives_its_answer(tiny_server, theirs, ours, value, beside):
    answer = text(tiny_server, **beside, **{theirs: value})
    assert answer == text(tiny_server, **beside, **{ours: value}) != text(tiny_server, **beside)


def test_an_extra_key_parts_the_prefix_cache(tiny_server):
    usages = [complete(tiny_server, prompt="k" * 40, extra_key=key)["usage"] for key in "aba"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32]


@pytest.mark.parametrize(
    "body",
    [
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"samplers": ["temperature", "top_k"]},
        {"n_probs": 3},
        {"repetition_detection": {"max_pattern_size": 4}},
        {"custom_params": {"thinking_budget": 5}},
        {"input_ids": [5]},
        {"plugins": [{"id": "web"}]},
    ],
    ids=lambda body: next(iter(body)),
)
def test_what_cannot_be_honoured_is_refused(tiny_server, body):
    for reply in (
        post(tiny_server, **body),
        tiny_server.http.post(CHAT, json={"messages": ASK} | body),
    ):
        assert error_of(reply, 400)["param"] == next(iter(body))


def test_neutral_values_change_nothing(tiny_server):
    neutral = {"repeat_last_n": 64, "repeat_penalty": 1, "grammar": "", "n_probs": 0, "min_keep": 0}
    neutral |= {"mirostat": 0, "mirostat_tau": 5, "cache_prompt": True, "provider": {"sort": "a"}}
    assert text(tiny_server, **neutral) == text(tiny_server)


def test_a_seed_of_minus_one_is_a_random_one(tiny_server):
    assert text(tiny_server, seed=-1, temperature=2) != text(tiny_server, seed=-1, temperature=2)


def test_a_limit_of_minus_one_is_none(tiny_server):
    context = tiny_server.engine.limits.max_model_len
    long = "a" * (context - 60)
    assert complete(tiny_server, prompt=long, max_tokens=-1)["usage"]["total_tokens"] == context
    for limit in ("max_tokens", "max_completion_tokens"):
        body = {"messages": [{"role": "user", "content": long}], "ignore_eos": True, limit: -1}
        assert tiny_server.http.post(CHAT, json=body).json()["usage"]["total_tokens"] == context


@pytest.fixture
def flagged(tiny_server, monkeypatch):
    def set_flags(**flags):
        monkeypatch.setattr(tiny_server.served, "settings", replace(tiny_server.settings, **flags))
        return tiny_server

    return set_flags


@pytest.mark.parametrize(
    ("flag", "field"), [(False, True), (True, None), (True, False), (False, None)]
)
def test_tokens_as_token_ids(flagged, flag, field):
    server, by_id = flagged(return_tokens_as_token_ids=flag), flag if field is None else field
    body = {"return_tokens_as_token_ids": field, "return_token_ids": True, "max_tokens": 4}
    (choice,) = both_ways(server, logprobs=2, echo=True, **body)
    names = [f"token_id:{i}" for i in choice["prompt_token_ids"] + choice["token_ids"]]
    assert (choice["logprobs"]["tokens"] == names) == by_id
    assert (names[-1] in choice["logprobs"]["top_logprobs"][-1]) == by_id
    body |= {"messages": ASK, "logprobs": True, "top_logprobs": 2}
    (choice,) = server.http.post(CHAT, json=body).json()["choices"]
    scores = choice["logprobs"]["content"]
    assert ([s["token"] for s in scores] == [f"token_id:{i}" for i in choice["token_ids"]]) == by_id
    assert scores[0]["top_logprobs"][0]["token"].startswith("token_id:") == by_id


def test_the_flag_for_processed_logprobs_is_a_default(flagged):
    def mass(**body):
        body |= {"top_k": 3, "logprobs": 3, "return_tokens_as_token_ids": True}
        top = complete(server, **body)["choices"][0]["logprobs"]["top_logprobs"][0]
        return sum(map(math.exp, top.values()))

    server = flagged(logprobs_mode="processed_logprobs")
    assert mass() == pytest.approx(1, abs=1e-4)
    assert mass(logprobs_mode="raw") < 0.9


def test_suppressed_tokens_are_never_written_and_drafts_are_counted(serve, tiny_llama, tmp_path):
    folder = Path(shutil.copytree(tiny_llama, tmp_path / "model"))
    config = {"eos_token_id": 2, "suppress_tokens": [70, 999_999]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    server = serve(str(folder), speculative="ngram")
    draft_always(server.engine)
    body = {"logit_bias": {70: 100, 71: 50}, "return_token_ids": True, "max_tokens": 40}
    for more in ({}, {"min_tokens": 40, "ignore_eos": False}, {"use_beam_search": True}):
        assert complete(server, **body | more)["choices"][0]["token_ids"] == [71] * 40
    drafts, tokens = (
        server.metric(f"vllm:spec_decode_num_{n}_total") for n in ("drafts", "draft_tokens")
    )
    assert 0 < drafts < tokens <= 7 * drafts
