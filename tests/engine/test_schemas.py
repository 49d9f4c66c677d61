"""Rewritten schemas, held to a validator: exact where nothing is named, and never narrower."""

import json
import random

import jsonschema
import pytest

from benchmarks.schemas import violations
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar
from tests.engine.test_grammar import Language

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
NUMBER, TEXT = {"type": "number"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": NUMBER, "b": TEXT}, "additionalProperties": False}
PAIRS = [{}, {"a": 1}, {"a": 7}, {"b": "x"}, {"a": 1, "b": "x"}, {"a": 7, "b": "y"}, {"a": "x"}]
MAP = {"type": "object", "additionalProperties": NUMBER}
MAPS = [{}, {"a": 1}, {"ab": 1}, {"Z": 1}, {"a": "x"}]


def tagged(tag, **rest):
    return {"type": "object", "properties": {"kind": {"const": tag}, **rest}, "required": ["kind"]}


EXACT = {
    "any name": (MAP | {"propertyNames": TEXT}, MAPS),
    "listed names": (MAP | {"propertyNames": {"enum": ["a", "Z"]}}, MAPS),
    "matching names": (MAP | {"propertyNames": {"pattern": "^[a-z]+$"}}, MAPS),
    "long names": (MAP | {"propertyNames": {"minLength": 2}}, MAPS),
    "never": ({"anyOf": [{"not": {}}, {"type": "integer"}]}, [1, "a", None, {}]),
    "int64": (
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        [0, 9 * 10**18, -9 * 10**18, 2**63, -(10**19)],
    ),
    "double": (NUMBER | {"minimum": 0, "maximum": 1.7976931348623157e308}, [0.5, -1]),
    "repeats allowed": ({"type": "array", "uniqueItems": False}, [[1, 1], 1]),
    "other words": (
        TEXT | {"not": {"enum": ["no", "none", "a.b", "é"]}},
        ["", "n", "no", "non", "none", "nones", "a.b", "axb", "é", "ée", 1],
    ),
    "not both": (PAIR | {"not": {"required": ["a", "b"]}}, PAIRS),
    "one of two": (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, PAIRS),
    "dependency": (PAIR | DRAFT4 | {"dependencies": {"a": ["b"]}}, PAIRS),
    "dependent schema": (PAIR | {"dependentSchemas": {"b": {"required": ["a"]}}}, PAIRS),
    "condition": (
        PAIR
        | {
            "if": {"properties": {"a": {"minimum": 5}}},
            "then": {"required": ["b"]},
            "else": {"properties": {"b": False}},
        },
        PAIRS,
    ),
    "not empty": (PAIR | {"minProperties": 1}, PAIRS),
    "unevaluated": ({"properties": {"a": NUMBER}, "unevaluatedProperties": False}, MAPS),
    "tagged union": (
        {
            "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
            "$defs": {"cat": tagged("cat", friend={"$ref": "#"}), "dog": tagged("dog")},
        },
        [{"kind": "cat", "friend": {"kind": "dog"}}, {"kind": "cat", "friend": 1}, {"kind": "x"}],
    ),
    "a reference into a rewritten part": (
        {"items": {"$ref": "#/not/not"}, "not": {"not": {"type": "array", "maxItems": 1}}},
        [[], [[]], [1], [[], []]],
    ),
    "an unused definition": (NUMBER | {"not": False, "$defs": {"a": {"contains": {}}}}, [1, "a"]),
    "look-ahead": (TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{3,}$"}, ["aB1", "ab1", "aBc", "B1"]),
    "JavaScript's classes": (TEXT | {"pattern": r"^[\w.\-[]+{$"}, ["a.-[{", "a", "]{"]),
}
LOOSE = {
    "uniqueItems": ({"type": "array", "items": NUMBER, "uniqueItems": True}, [1, 1], ["a"]),
    "pattern": (TEXT | {"pattern": r"^(?!\.)[a-z.]+$"}, ".a", "A"),
    "format": (TEXT | {"format": "colour", "maxLength": 3}, "red", "green"),
    "contains": ({"type": "array", "contains": NUMBER}, [], 1),
    "not": (NUMBER | {"not": {"multipleOf": 2}, "minimum": 0}, 2, -1),
    "oneOf": (TEXT | {"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, "ab", "c"),
    "$ref": ({"type": "array", "items": {"$ref": "other.json"}}, [1], 1),
    "maxProperties": (
        {"properties": dict.fromkeys("abc", NUMBER), "maxProperties": 2},
        dict.fromkeys("abc", 1),
        {"b": "x"},
    ),
}


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return Language(tmp_path_factory.mktemp("vocabulary"), [])


def grammar(schema, **options):
    return Grammar("json", json.dumps(schema), **options)


def accepts(language, grammar, value):
    return language.accepts(grammar, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize(("schema", "values"), EXACT.values(), ids=EXACT)
def test_a_strict_schema_is_rewritten_without_loss(language, schema, values):
    validator = jsonschema.validators.validator_for(schema)(schema)
    valid = list(filter(validator.is_valid, values))
    assert [value for value in values if accepts(language, grammar(schema), value)] == valid
    assert 0 < len(valid) < len(values)


@pytest.mark.parametrize("keyword", LOOSE)
def test_the_rest_of_a_schema_is_enforced_and_the_keyword_named(language, keyword):
    schema, let_through, refused = LOOSE[keyword]
    loose = grammar(schema, strict=False)
    assert language.compiler.compile(loose, None).passed_over == (keyword,)
    assert accepts(language, loose, let_through)
    assert not accepts(language, loose, refused)
    with pytest.raises(InvalidRequestError, match=keyword.removeprefix("$")):
        language.compiler.compile(grammar(schema), None)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strnig"}, "strnig"),
        (TEXT | {"pattern": "^(ab$"}, "unclosed group"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        ({"properties": []}, "wrong type"),
        ({"minimum": "1"}, "minimum"),
    ],
)
def test_a_mistake_is_refused_even_when_not_strict(language, schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        language.compiler.compile(grammar(schema, strict=False), None)


def random_schema(rng, depth):
    if depth == 0:
        return rng.choice(
            [
                *(NUMBER, TEXT, {"type": "object"}, {"minimum": 5}, {"maxLength": 1}),
                *({"enum": ["x", None]}, {"const": 1}, {"required": ["a"]}, {"required": ["b"]}),
            ]
        )
    a, b, c = (random_schema(rng, rng.randrange(depth)) for _ in range(3))
    forms = [{"not": a}, {"if": a, "then": b, "else": c}, {"dependentSchemas": {"a": a}}]
    forms += [{keyword: [a, b]} for keyword in ("oneOf", "anyOf", "allOf")]
    return rng.choice([*forms, {"properties": {"a": a, "b": b}}])


def test_random_schemas_agree_with_a_validator(language):
    rng, exact = random.Random(0), 0
    values = [*PAIRS, 1, 7, 2.5, "x", "xy", None, True, []]
    for _ in range(150):
        schema = {"properties": {"a": True, "b": True}, "allOf": [random_schema(rng, 3)]}
        loose = grammar(schema, strict=False)
        valid = [value for value in values if not violations(json.dumps(value), schema, set())]
        if not valid:
            continue
        accepted = [value for value in values if accepts(language, loose, value)]
        if language.compiler.compile(loose, None).passed_over:
            assert all(value in accepted for value in valid), schema
        else:
            exact += 1
            assert accepted == valid, schema
    assert exact > 100


@pytest.mark.parametrize(
    ("prefill", "good", "bad"),
    [
        ('{"a":', " 1}", '{"a": 1}'),
        ('\n{"b": "x{', 'y"}', "}"),
        ('Here: {"a": 1', "2}", '{"a": 1}'),
        ("Here [it] is:", '{"a": 1}', " 1}"),
        ("{}", "", "{}"),
    ],
)
def test_an_answer_goes_on_from_its_prefill(language, prefill, good, bad):
    assert language.accepts(grammar(PAIR, prefill=prefill), good)
    assert not language.accepts(grammar(PAIR, prefill=prefill), bad)


def test_a_prefill_that_can_never_fit_is_refused(language):
    with pytest.raises(InvalidRequestError, match="prefill"):
        language.compiler.compile(grammar(PAIR, prefill='{"c":'), None)
