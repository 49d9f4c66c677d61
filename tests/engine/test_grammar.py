import json
import re

import jsonschema
import pytest
import transformers

from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.grammar import MAX_GRAMMAR_CHARACTERS, GrammarCompiler
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.engine import Engine
from headrace.engine.params import Grammar, Reasoning, SamplingParams
from tests.schemas import DIGIT, SCHEMAS, record
from tests.tiny import EOS, SMOL, VOCAB, save_tokenizer


def schema(value):
    return Grammar("json", json.dumps(value), "response_format")


def tag(value):
    return Grammar("structural_tag", json.dumps(value))


class Language:
    def __init__(self, folder, added):
        save_tokenizer(folder)
        pretrained = transformers.AutoTokenizer.from_pretrained(folder)
        pretrained.add_tokens(added)
        pretrained.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(self.tokenizer, VOCAB + len(added), frozenset([EOS]))

    def accepts(self, grammar, text, reasoning=None):
        constraint = self.compiler.compile(grammar, reasoning)
        for token in self.tokenizer.encode(text):
            if not allows(constraint.mask(), token):
                return False
            constraint.advance(token)
        return constraint.finished or allows(constraint.mask(), EOS)


def allows(mask, token):
    return bool(mask[token // 32] >> token % 32 & 1)


@pytest.fixture(scope="module", params=[[], ["<think>", "</think>", "<f>", "</f>"]], ids=len)
def language(request, tmp_path_factory):
    """Markers are spelled out in one vocabulary, and single tokens in the other."""
    return Language(tmp_path_factory.mktemp("vocabulary"), request.param)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, max_model_len=512) as engine:
        yield engine


CALL = {"begin": "<f>a", "content": {"type": "json_schema", "json_schema": DIGIT}, "end": "</f>"}
NOTE = {"type": "tag", "begin": "<f>", "content": {"type": "any_text"}, "end": "\n</f>"}
STRUCTURES = {
    "structures": [{"begin": "<f>a", "schema": DIGIT, "end": "</f>"}],
    "triggers": ["<f>"],
}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f>"], "tags": [CALL]}


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (Grammar("json_object"), ["{}", '{\n  "a": [1, 2]\n}'], ["[]", "{} ", "{  }", "{\n\n}"]),
        (schema(True), ["1", '"a"'], ["a"]),
        (schema({"x-guidance": {"whitespace_pattern": " +"}}), ["[ ]"], ["[  ]"]),
        (Grammar("regex", r"^\d{2}/\n$"), ["12/\n"], ["١٢/\n", "12"]),
        (Grammar("choice", '["a", "ab", "\\"🦩", ""]'), ["a", "ab", '"🦩', ""], ["b", "abb"]),
        (Grammar("grammar", 'start: "x" N+\nN: /[0-9]/'), ["x12"], ["x"]),
        (Grammar("grammar", 'root ::= "x" [0-9]+'), ["x12"], ["x"]),
        (tag(STRUCTURES), ["", "a <f>a1</f> b<f>a2</f>"], ["<f>b", "<f>a1", "x<f>aa</f>"]),
        (tag({"format": TRIGGERED | {"at_least_one": True}}), ["<f>a1</f>."], ["", ".<f>a1</f>"]),
        (tag({"format": TRIGGERED | {"stop_after_first": True}}), [".<f>a1</f>"], ["<f>a1</f>."]),
        (
            tag({"format": {"type": "sequence", "elements": [NOTE, CALL | {"type": "tag"}]}}),
            ["<f>any\nthing\n</f><f>a7</f>"],
            ["<f>any\n</f>more\n</f><f>a7</f>"],
        ),
    ],
)
def test_each_kind_accepts_its_language_alone(language, grammar, good, bad):
    assert [text for text in good + bad if language.accepts(grammar, text)] == good


def test_a_grammar_starts_after_an_optional_think_block(language):
    texts = ["7", "<think>\nnot 7</think>\n\n7", "<think>7", "<think></think>x", "a</think>7"]
    accepted = [text for text in texts if language.accepts(schema(DIGIT), text, Reasoning())]
    assert accepted == texts[:2]


def test_a_think_block_that_the_prompt_opened_must_close(language):
    texts = ["hm</think>7", "7", "a</think>b</think>7"]
    opened = Reasoning(opened=True)
    assert [text for text in texts if language.accepts(schema(DIGIT), text, opened)] == texts[:1]


def test_an_answer_that_could_spell_a_think_block_still_follows_it(language):
    grammar = Grammar("regex", ".{1,20}")
    assert language.accepts(grammar, "<think>" + "a" * 30 + "</think>b", Reasoning())


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (schema({"type": "string", "pattern": "^(ab$"}), "unclosed group"),
        (schema({"type": "strnig"}), "strnig"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"not": {"const": 1}, "x-guidance": {"lenient": True}}), "not"),
        (schema({"$ref": "#/$defs/absent"}), "absent"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (schema({"$ref": "#"}), "allows no text"),
        (schema([1]), "must be an object"),
        (schema({"const": "x" * MAX_GRAMMAR_CHARACTERS}), "longer than"),
        (Grammar("json", "{"), "Expecting"),
        (Grammar("json", "[" * 50_000), "nested too deeply"),
        (Grammar("regex", "(?=a)b"), "look-around"),
        (Grammar("regex", ""), "empty"),
        (Grammar("regex", "a{40000}"), "dictates over"),
        (Grammar("regex", "\ud800"), "surrogate"),
        (Grammar("choice", "[]"), "at least one"),
        (Grammar("choice", "[1]"), "a string"),
        (Grammar("grammar", "start: absent"), "absent"),
        (Grammar("grammar", "what?"), "GBNF"),
        (tag(STRUCTURES | {"triggers": ["<g"]}), "trigger"),
        (tag({"format": {"type": "qwen_xml_parameter"}}), "not supported"),
        (tag({"format": {"type": "sequence", "elements": [{"type": "any_text"}, NOTE]}}), "last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_its_cause(language, grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        language.compiler.compile(grammar, None)
    assert refusal.value.param == grammar.param
    assert "part_0" not in str(refusal.value)


def test_a_chain_that_would_overflow_the_stack_is_refused(language):
    def rules(count):
        chain = "".join(f"a{i}: a{i + 1}\n" for i in range(count))
        return Grammar("grammar", f'start: a0 <|im_start|>?\n{chain}a{count}: "x"')

    refs = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}
    for grammar in (rules(9000), schema({"$ref": "#/$defs/0", "$defs": refs})):
        with pytest.raises(InvalidRequestError, match="too complex"):
            language.compiler.compile(grammar, None)
    assert language.accepts(rules(200), "x")


def test_a_large_grammar_is_served(language):
    assert language.accepts(schema({"enum": [f"word{i}" for i in range(5000)]}), '"word4999"')


@pytest.mark.slow
def test_a_grammar_that_would_take_minutes_is_refused(language):
    with pytest.raises(InvalidRequestError, match="too complex"):
        language.compiler.compile(Grammar("regex", "a?" * 90_000), None)


def test_forks_and_masks_in_flight_are_unaffected_by_advancing(language):
    grammar = Grammar("regex", "ab")
    a, b = language.tokenizer.encode("ab")
    parent = language.compiler.compile(grammar, None)
    in_flight, child = parent.mask(), parent.fork()
    parent.advance(a)
    assert allows(parent.mask(), b)
    for mask in (in_flight, child.mask(), language.compiler.compile(grammar, None).mask()):
        assert allows(mask, a)
        assert not allows(mask, b)


@pytest.mark.parametrize("size", [VOCAB - 10, VOCAB + 100])
def test_a_mask_is_as_wide_as_the_logits(language, size):
    compiler = GrammarCompiler(language.tokenizer, size, frozenset([EOS]))
    mask = compiler.compile(Grammar("regex", ".*"), None).mask()
    assert len(mask) == -(-size // 32)
    assert not any(allows(mask, token) for token in range(VOCAB + 4, size))


def count_valid_generations(engine):
    valid = 0
    for seed, value in enumerate(SCHEMAS.values()):
        params = SamplingParams(
            n=10, temperature=1.5, seed=seed, max_tokens=160, grammar=schema(value)
        )
        finished = [
            output.text
            for output in engine.generate("Some JSON:\n", params)[0].outputs
            if output.finish_reason != "length"
        ]
        assert finished, value
        for text in finished:
            jsonschema.validate(json.loads(text), value, format_checker=jsonschema.FormatChecker())
        valid += len(finished)
    return valid


def test_200_hot_generations_validate(engine):
    assert count_valid_generations(engine) >= 180


@pytest.mark.slow
def test_200_hot_generations_of_a_real_model_validate():
    with Engine(SMOL) as engine:
        assert count_valid_generations(engine) >= 180


def test_a_finished_grammar_ends_the_request_without_another_step(engine):
    params = SamplingParams(grammar=Grammar("regex", "[ab]{5}"), ignore_eos=True, max_tokens=50)
    (output,) = engine.generate("x", params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (5, "stop")


@pytest.mark.parametrize("text", ["<|im_end|>", "a<|im_start|><|im_end|>b"])
def test_dictated_text_may_spell_a_special_token(engine, text):
    for grammar, expected in [
        (Grammar("choice", json.dumps([text])), text),
        (schema({"const": text}), f'"{text}"'),
    ]:
        (output,) = engine.generate("x", SamplingParams(grammar=grammar, max_tokens=50))[0].outputs
        assert (output.text, output.finish_reason) == (expected, "stop")


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize(("options", "expected"), [([""], ""), (["a", "abc"], "abc")])
def test_min_tokens_holds_until_the_grammar_must_end(engine, options, expected, beams):
    params = SamplingParams(
        grammar=Grammar("choice", json.dumps(options)),
        min_tokens=5,
        logit_bias={EOS: 100},
        use_beam_search=beams,
    )
    (output,) = engine.generate("x", params)[0].outputs
    assert (output.text, output.finish_reason) == (expected, "stop")


def test_a_stop_token_may_end_a_grammar_only_where_it_is_complete(engine):
    (stop,) = engine.tokenizer.encode(".")
    params = SamplingParams(
        grammar=Grammar("regex", "a{3,}"),
        stop_token_ids=[stop],
        logit_bias={stop: 100, EOS: -100},
        max_tokens=9,
    )
    (output,) = engine.generate("x", params)[0].outputs
    assert (output.text, output.stop_reason) == ("aaa", stop)


def test_a_model_that_loves_white_space_still_finishes(engine):
    bias = dict.fromkeys(engine.tokenizer.encode(" \n\t"), 100)
    params = SamplingParams(grammar=schema(record(a=DIGIT)), logit_bias=bias, max_tokens=200, n=4)
    for output in engine.generate("x", params)[0].outputs:
        assert output.finish_reason == "stop"
        assert list(json.loads(output.text)) == ["a"]


def test_beams_follow_a_grammar(engine):
    grammar = Grammar("regex", "[a-f]{3}-[0-9]")
    params = SamplingParams(grammar=grammar, n=4, use_beam_search=True, max_tokens=20)
    texts = {output.text for output in engine.generate("x", params)[0].outputs}
    assert len(texts) == 4
    assert all(re.fullmatch(grammar.source, text) for text in texts)
