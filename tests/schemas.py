"""Twenty JSON schemas that differ in what they ask of a grammar."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}
TREE = record(leaf=FLAG, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})

SCHEMAS = {
    "flat": record(name=WORD, age=DIGIT),
    "nested": record(a=record(b=record(c=FLAG))),
    "ref": {**record(x={"$ref": "#/$defs/p"}, y={"$ref": "#/$defs/p"}), "$defs": {"p": DIGIT}},
    "recursive": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    "any_of": {"anyOf": [record(cat=WORD), record(dog=DIGIT)]},
    "one_of": {"oneOf": [record(kind={"const": "a"}, n=DIGIT), record(kind={"const": "b"})]},
    "all_of": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    "type_union": record(value={"type": ["boolean", "null"]}),
    "enum": {"enum": ["red", 3, None, True, [1], {"a": 1}]},
    "unicode_enum": record(bird={"enum": ["🦩", "鱻", 'é\n"\\']}),
    "unicode_keys": record(**{"名前": WORD, "größe": DIGIT}),
    "unicode_pattern": {"type": "string", "pattern": "^[α-ω]{2,4}$"},
    "pattern": record(zip={"type": "string", "pattern": r"^\d{5}(-\d{4})?$"}),
    "lengths": {"type": "string", "minLength": 3, "maxLength": 5},
    "date": record(day={"type": "string", "format": "date"}),
    "range": record(n={"type": "integer", "minimum": -40, "exclusiveMaximum": -7}),
    "multiple": record(n={"type": "integer", "minimum": 0, "maximum": 999, "multipleOf": 7}),
    "array": {"type": "array", "items": record(ok=FLAG), "minItems": 2, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    "optional": {**record(a=FLAG, b=DIGIT, c=WORD), "required": ["b"]},
}
