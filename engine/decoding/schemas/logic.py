"""`not`, `if` and `oneOf` in terms of `anyOf` and `allOf`, where that is exact."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from headrace.engine.decoding.schemas.bundle import Bundle, Node, Schema

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_OPPOSITE_BOUNDS = {  # the type that it bounds, the opposite keyword, and the step between them
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
_DEEPEST = 6  # also what ends a walk round a cycle of `$ref`s
_MOST_STEPS = 50_000  # for a whole schema; unions are compared pair by pair
_MOST_EXCLUSIONS = 12  # each one multiplies the size of the grammar
_LONGEST_EXCLUDED = 60  # characters; each one nests the pattern deeper


class InexactError(Exception):
    """There is no exact way to write it, or none of a reasonable size."""


class Logic:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._steps = 0

    def opposite(self, schema: Schema, depth: int = 0) -> Schema:
        """Accepts exactly what `schema` rejects."""
        self._step()
        if isinstance(schema, bool):
            return not schema
        if depth > _DEEPEST:
            raise InexactError
        ways = [way for key in schema for way in self._violations(schema, key, depth + 1) if way]
        return {"anyOf": ways} if ways else False

    def conditional(self, node: Node) -> Node:
        met = {"allOf": [node["if"], node.get("then", True)]}
        unmet = {"allOf": [self.opposite(node["if"]), node.get("else", True)]}
        return {"anyOf": [met, unmet]}

    def exactly_one(self, node: Node) -> Node:
        """Each branch of `oneOf`, less the other branches that it may overlap."""
        shared = {key: node[key] for key in ("type", "required") if key in node}
        branches = node["oneOf"]
        whole = [{"allOf": [shared, branch]} for branch in branches]
        options, exclusions = [], 0
        for i, branch in enumerate(branches):
            rivals = [
                other
                for j, other in enumerate(branches)
                if i != j and not self._disjoint(whole[i], whole[j], 0)
            ]
            if (exclusions := exclusions + len(rivals)) > _MOST_EXCLUSIONS:
                raise InexactError
            options.append({"allOf": [branch, *map(self.opposite, rivals)]} if rivals else branch)
        return {"anyOf": options}

    def conjuncts(self, schema: Schema, depth: int = 0) -> list[Node]:
        """Nodes that a value of `schema` fits, through `$ref` and `allOf`."""
        if isinstance(schema, bool) or depth > _DEEPEST:
            return [{"enum": []}] if schema is False else []
        self._step()
        parts = [*schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self._bundle.target(schema["$ref"]))
        return [schema, *(node for part in parts for node in self.conjuncts(part, depth + 1))]

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise InexactError

    def _violations(self, node: Node, keyword: str, depth: int) -> Iterator[Schema]:
        value = node[keyword]
        match keyword:
            case "$ref":
                yield self.opposite(self._bundle.target(value), depth)
            case "not":
                yield value
            case "allOf":
                yield from (self.opposite(part, depth) for part in value)
            case "anyOf":
                yield {"allOf": [self.opposite(part, depth) for part in value]}
            case "type" if "integer" not in _listed(value) or "number" in _listed(value):
                yield from ({"type": kind} for kind in _TYPES if kind not in _listed(value))
            case "const" | "enum":
                yield from _other_values([value] if keyword == "const" else value)
            case "required":
                yield from ({"type": "object", "properties": {name: False}} for name in value)
            case "properties":
                yield from (
                    {"type": "object", "properties": {name: wrong}, "required": [name]}
                    for name, part in value.items()
                    if (wrong := self.opposite(part, depth))
                )
            case _ if keyword in _OPPOSITE_BOUNDS:
                kind, opposite, step = _OPPOSITE_BOUNDS[keyword]
                if step == 0 or value + step >= 0:
                    yield {"type": kind, opposite: value + step}
            case _:
                raise InexactError

    def _disjoint(self, first: Schema, second: Schema, depth: int) -> bool:
        """True only if no value fits both."""
        if depth > 2:
            return False
        ours, theirs = self.conjuncts(first), self.conjuncts(second)
        nodes = ours + theirs
        listed = [values for node in nodes if (values := _values(node)) is not None]
        if listed and not any(all(value in other for other in listed) for value in listed[0]):
            return True
        kinds = set(_TYPES).intersection(*map(_types, nodes))
        if kinds != {"object"}:
            return not kinds
        return any(
            self._disjoint(_property(ours, name), _property(theirs, name), depth + 1)
            for node in nodes
            for name in node.get("required", ())
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _types(node: Node) -> set[str]:
    """Integers count as numbers."""
    if (values := _values(node)) is not None:
        return {_TYPE_OF.get(type(value), "number") for value in values}
    return {
        "number" if kind == "integer" else kind for kind in _listed(node.get("type", [*_TYPES]))
    }


def _property(nodes: list[Node], name: str) -> Node:
    parts = []
    for node in nodes:
        others = True if "patternProperties" in node else node.get("additionalProperties", True)
        parts.append(node.get("properties", {}).get(name, others))
    return {"allOf": parts}


def _other_values(values: list[Any]) -> Iterator[Node]:
    kinds = _types({"enum": values})
    words = sorted(value for value in values if isinstance(value, str))
    if kinds - {"null", "boolean", "string"} or any(len(w) > _LONGEST_EXCLUDED for w in words):
        raise InexactError
    yield from ({"type": kind} for kind in _TYPES if kind not in kinds)
    if "boolean" in kinds:
        yield from ({"const": flag} for flag in (True, False) if flag not in values)
    if words:
        yield {"type": "string", "pattern": f"^{_other_words(words)}$"}


def _other_words(words: list[str]) -> str:
    """A pattern for any text but these sorted words: it leaves their trie, or stops short."""
    rests = {
        re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", first): [w[1:] for w in group]
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    }
    options = [f"[^{''.join(rests)}](?s:.*)" if rests else "(?s:.+)"]
    options += [first + _other_words(rest) for first, rest in rests.items()]
    return f"(?:{'|'.join(options)})" + ("" if "" in words else "?")
