import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.chatting import saying
from tests.app.completing import (
    COMPLETIONS,
    SHORT,
    both_ways,
    chunks,
    complete,
    error_of,
    post,
)
from tests.tiny import EOS, VOCAB

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 0}


def test_a_real_model_continues_a_text_through_the_sdk(smol_server):
    asked = {"model": "smol", "prompt": "The capital of France is", "temperature": 0}
    create = smol_server.client.completions.create
    reply = create(**asked, max_tokens=4, logprobs=2)
    (choice,) = reply.choices
    assert choice.text.startswith(" Paris")
    assert "".join(choice.logprobs.tokens) == choice.text
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("smol", 5, 9)
    streamed = create(**asked, max_tokens=4, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text


def test_a_real_model_that_repeats_rare_characters_cuts_only_the_last(smol_server):
    body = {"prompt": "🦩鱻" * 6, "temperature": 0}
    texts = [both_ways(smol_server, **body, max_tokens=n)[0]["text"] for n in range(1, 9)]
    assert texts[-1].startswith("🦩")
    assert any(text.endswith("\ufffd") for text in texts)
    assert all(set(text.rstrip("\ufffd")) <= set("🦩鱻") for text in texts)


def test_every_shape_of_prompt_means_the_same(tiny_server):
    def tokens(prompt):
        choices = both_ways(tiny_server, prompt=prompt, temperature=0, return_token_ids=True)
        return [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices]

    (one,), (two,) = tokens("one"), tokens("two")
    assert one[1] != two[1]
    assert tokens(one[0]) == tokens([one[0]]) == tokens(["one"]) == [one]
    assert tokens(["one", "two"]) == tokens([one[0], two[0]]) == [one, two]


@pytest.mark.parametrize("extra", [{}, {"best_of": 5}, {"use_beam_search": True}])
def test_choices_are_indexed_prompt_by_prompt(tiny_server, extra):
    body = {"prompt": ["one", "three"], "n": 3, "echo": True, "logprobs": 0} | extra
    choices = both_ways(tiny_server, **body)
    assert [choice["text"][:3] for choice in choices] == ["one"] * 3 + ["thr"] * 3
    assert [choice["finish_reason"] for choice in choices] == ["length"] * 6
    assert len({repr(choice["logprobs"]) for choice in choices}) == 6
    usage = complete(tiny_server, **body)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        8,
        24,
        32,
    )


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"max_tokens": None}, 16),
        ({"max_tokens": None, "min_tokens": 20}, 20),
        ({"max_completion_tokens": 7}, 7),
        ({"max_tokens": 0}, 0),
        ({"ignore_eos": False, "logit_bias": {EOS: 100}}, 1),
        ({"ignore_eos": False, "logit_bias": {EOS: 100}, "min_tokens": 2}, 3),
    ],
)
def test_the_length_of_a_reply(tiny_server, body, tokens):
    assert complete(tiny_server, **body)["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("a STO b STOP c", "stop", None)),
        ({"stop": ["", "x", "STOP"]}, ("a STO b ", "stop", "STOP")),
        ({"stop": "STOP", "include_stop_str_in_output": True}, ("a STO b STOP", "stop", "STOP")),
        ({"stop": "STOP", "max_tokens": 5}, ("a STO", "length", None)),
    ],
)
def test_how_a_reply_ends(tiny_server, body, expected):
    with saying(tiny_server, "a STO b STOP c"):
        (choice,) = both_ways(tiny_server, **{"max_tokens": 50, "ignore_eos": False} | body)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == expected


def test_special_tokens_stop_a_reply_or_show_when_asked(tiny_server):
    body = {"max_tokens": 50, "ignore_eos": False}
    with saying(tiny_server, "a<|im_start|>b"):
        assert both_ways(tiny_server, **body)[0]["text"] == "ab"
        (stopped,) = both_ways(tiny_server, **body, stop_token_ids=[1])
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        assert both_ways(tiny_server, **body)[0]["text"].startswith("a<|im_start|>b")
    assert (stopped["text"], stopped["stop_reason"]) == ("a", 1)


@pytest.mark.parametrize(
    "narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-4}]
)
def test_each_sampling_field_reaches_the_sampler(tiny_server, narrowing):
    def tokens(**body):
        choices = complete(tiny_server, max_tokens=12, return_token_ids=True, **body)["choices"]
        return choices[0]["token_ids"]

    assert tokens(**narrowing) == tokens(temperature=0) != tokens()


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_each_penalty_reaches_the_sampler(tiny_server, penalty):
    body = {"logit_bias": {70: 30}, "logprobs": 2, "logprobs_mode": "processed"}

    def runner_up(**extra):
        (choice,) = complete(tiny_server, **body, **extra)["choices"]
        return sorted(choice["logprobs"]["top_logprobs"][-1].values())[-2]

    assert runner_up(**penalty) > runner_up() + 1


def test_a_prompt_can_be_truncated_from_the_left(tiny_server):
    body = {"prompt": "x" * 3000 + "end", "echo": True, "max_tokens": 0}
    assert both_ways(tiny_server, **body, truncate_prompt_tokens=3)[0]["text"] == "end"
    fitted = complete(tiny_server, **body | {"max_tokens": 2}, truncate_prompt_tokens=-1)
    assert fitted["usage"]["total_tokens"] == 2048


def test_echo_scores_the_prompt_and_generates_nothing(tiny_server):
    (choice,) = both_ways(tiny_server, prompt="a é b", **SCORING)
    scores = choice["logprobs"]
    assert choice["text"] == "a é b"
    assert scores["text_offset"] == [0, 1, 2, 2, 3, 4]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert all(value < 0 for value in scores["token_logprobs"][1:])
    assert complete(tiny_server, **SCORING)["usage"]["completion_tokens"] == 0


def test_scores_are_equal_cold_warm_and_with_more_alternatives(tiny_server):
    body = SCORING | {"prompt": "Scored three times, with a warm cache after the first. " * 6}
    replies = [complete(tiny_server, **body | {"logprobs": count}) for count in (1, 1, 5)]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[0] == 0 < cached[1] == cached[2]
    cold, warm, wide = (reply["choices"][0]["logprobs"] for reply in replies)
    assert len(cold["token_logprobs"]) == len(body["prompt"])
    assert cold == warm
    assert wide["token_logprobs"] == cold["token_logprobs"]
    assert max(map(len, wide["top_logprobs"][1:])) == 6


def test_lm_eval_gets_one_score_more_than_its_prompt_and_can_tell_greedy(tiny_server):
    (greedy,) = complete(tiny_server, temperature=0, return_token_ids=True)["choices"]
    prompt = greedy["prompt_token_ids"] + greedy["token_ids"]
    body = {"prompt": [prompt], "max_tokens": 1, "ignore_eos": False, "logit_bias": {EOS: 100}}
    (choice,) = both_ways(tiny_server, **SCORING | body, stop=list("abcdef"))
    scores = choice["logprobs"]
    assert {len(values) for values in scores.values()} == {len(prompt) + 1}
    best = [max(top.values()) for top in scores["top_logprobs"][4:-1]]
    assert scores["token_logprobs"][4:-1] == best


def test_prompt_logprobs_come_in_vllms_shape(tiny_server):
    body = {"prompt_logprobs": 2, "return_token_ids": True, "echo": True, "logprobs": 0}
    (choice,) = both_ways(tiny_server, **body)
    first, *rest = choice["prompt_logprobs"]
    assert first is None
    own = [by_id[str(i)] for by_id, i in zip(rest, choice["prompt_token_ids"][1:], strict=True)]
    assert [entry["decoded_token"] for entry in own] == list("nce")
    assert [entry["logprob"] for entry in own] == choice["logprobs"]["token_logprobs"][1:4]
    for by_id, entry in zip(rest, own, strict=True):
        assert {other["rank"] for other in by_id.values()} == {1, 2, entry["rank"]}


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_cold_sampling_has_finite_logprobs(tiny_server, mode):
    body = {"temperature": 0.01, "top_p": 0.3, "logprobs": 5, "logprobs_mode": mode}
    tops = both_ways(tiny_server, max_tokens=300, **body)[0]["logprobs"]["top_logprobs"]
    assert len(tops) == 300
    assert all(math.isfinite(value) for top in tops for value in top.values())
    assert max(map(len, tops)) == (5 if mode == "raw" else 1)


def test_a_seed_gives_the_same_tokens_and_logprobs_among_others(tiny_server):
    def ask(seed):
        return complete(tiny_server, seed=seed, n=4, max_tokens=12, logprobs=2)["choices"]

    alone = {seed: ask(seed) for seed in (0, 11)}
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    for seed, choices in alone.items():
        assert together[seed] == choices
        assert len({repr(choice["logprobs"]) for choice in choices}) == 4


def test_usage_in_a_stream(tiny_server):
    assert not any("usage" in chunk for chunk in chunks(tiny_server))
    *pieces, last = chunks(tiny_server, n=2, stream_options={"include_usage": True})
    assert all(piece["usage"] is None for piece in pieces)
    assert (last["choices"], last["usage"]) == ([], complete(tiny_server, n=2)["usage"])
    options = {"continuous_usage_stats": True}
    running = chunks(tiny_server, stream_options=options, return_token_ids=True)
    sent = 0
    for chunk in running:
        sent += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert sent == 4


def test_a_sloppy_request_is_served_like_the_clean_one(tiny_server):
    schema = tiny_server.http.get("/openapi.json").json()["components"]["schemas"]
    nulls = dict.fromkeys(schema["CompletionRequest"]["properties"])
    bookkeeping = {"user": "u", "metadata": {}, "store": False, "service_tier": "auto"}
    neutral = {"prompt_cache_key": "k", "suffix": "", "typical_p": 1.0, "stop": "", "novel": [1]}
    body = b"\xef\xbb\xbf" + json.dumps(nulls | bookkeeping | neutral | SHORT).encode()
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    reply = tiny_server.http.post(COMPLETIONS, content=body, headers=as_curl_sends_it)
    assert reply.json()["choices"] == complete(tiny_server)["choices"]


BAD_REQUESTS = [
    *(({"prompt": p}, "prompt") for p in (None, "", [], [[]], ["a", ""], [-1], [[5], [VOCAB]], 7)),
    ({"prompt": "a" * 2048}, "prompt"),
    ({"prompt": ["a", 5]}, "prompt[1]"),
    *(({"logit_bias": bias}, "logit_bias") for bias in ({-1: 1}, {VOCAB: 1}, {5: 101})),
    *(({"stop_token_ids": [token]}, "stop_token_ids") for token in (-1, VOCAB)),
    *(
        ({name: value}, name)
        for name, values in {
            "max_tokens": [-2, 2045, 1.5, "many", 1 << 63],
            "min_tokens": [5],
            "n": [0],
            "best_of": [0],
            "temperature": [-0.1, 2.1],
            "top_p": [0, 1.1],
            "top_k": [-2],
            "min_p": [2],
            "presence_penalty": [3],
            "frequency_penalty": [-3],
            "repetition_penalty": [0],
            "logprobs": [-1, 21],
            "prompt_logprobs": [-1, 21],
            "logprobs_mode": ["cooked"],
            "seed": [1e30],
            "truncate_prompt_tokens": [0],
            "suffix": ["the end"],
            "guided_json": ["{"],
            "typical_p": [0.5],
        }.items()
        for value in values
    ),
    ({"stream_options": {"include_usage": "maybe"}}, "stream_options.include_usage"),
]


@pytest.mark.parametrize(("body", "param"), BAD_REQUESTS, ids=lambda value: repr(value)[:40])
def test_a_bad_request_is_a_400_that_names_the_field(tiny_server, body, param):
    for stream in (False, True):
        error = error_of(post(tiny_server, stream=stream, **body), 400)
        assert (error["type"], error["param"]) == ("invalid_request_error", param)


def test_bad_requests_leave_a_neighbour_unharmed(tiny_server):
    alone = complete(tiny_server, max_tokens=600)["choices"]
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(complete, tiny_server, max_tokens=600)
        for body, _ in BAD_REQUESTS:
            error_of(post(tiny_server, **body), 400)
    assert neighbour.result()["choices"] == alone


@pytest.mark.parametrize("characters", [3000, 1_000_000])
def test_a_prompt_past_the_context_has_openais_code(tiny_server, characters):
    error = error_of(post(tiny_server, prompt="a" * characters, stream=True), 400)
    assert error["code"] == "context_length_exceeded"
    assert "2048" in error["message"]
