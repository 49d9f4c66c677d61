"""A budget cuts a thought at the same token, whatever else the engine is doing."""

import pytest

from headrace import Engine, SamplingParams
from headrace.engine.params import Reasoning
from tests.drafters.checks import draft_always

PROMPT = [9, 10, 11] * 6


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_the_same_answer_under_load_and_with_speculation(tiny_llama, drafter):
    usual = {"device": "cpu", "kv_cache_tokens": 4096}
    more = {"speculative": "ngram"} if drafter == "ngram" else {"draft_model": tiny_llama}
    plain = Engine(tiny_llama, **usual)
    guessing = Engine(tiny_llama, **usual, **more)
    draft_always(guessing)
    end = plain.tokenizer.encode("</t>")

    def answer(engine, prompts, budget):
        params = SamplingParams(
            reasoning=Reasoning("<t>", "</t>", opened=True, budget=budget),
            logit_bias={9: 9},  # a thought that repeats itself, so that guesses come true
            seed=3,
            max_tokens=30,
            ignore_eos=True,
            logprobs=2,
        )
        (output,) = engine.generate(prompts, params)[-1].outputs
        return output.token_ids, output.logprobs

    unlimited, _ = answer(plain, [PROMPT], None)
    for budget in (0, 7, 12, 13):
        ids, _ = expected = answer(plain, [PROMPT], budget)
        assert ids[: budget + len(end)] == unlimited[:budget] + end
        assert answer(plain, [[5, 6], [7] * 40, PROMPT], budget) == expected
        assert answer(guessing, [PROMPT], budget) == expected
        assert answer(guessing, [[5, 6], PROMPT], budget) == expected
    assert guessing.stats().accepted_tokens > 20


def test_the_count_begins_where_the_model_opens_a_thought(tiny_llama):
    engine = Engine(tiny_llama, kv_cache_tokens=1024)
    (a,), end = engine.tokenizer.encode("a"), engine.tokenizer.encode("</t>")

    def answer(start):
        reasoning = Reasoning(start, "</t>", budget=3)
        params = SamplingParams(reasoning=reasoning, logit_bias={a: 100}, max_tokens=10)
        return engine.generate([PROMPT], params)[0].outputs[0].token_ids

    assert answer("aa") == [a] * 5 + end + [a]
    assert answer("ab") == [a] * 10
