"""A schema of any draft in one plain form, so that rewriting a part cannot break a `$ref` to it."""

from collections import deque
from typing import Any

from referencing import Registry
from referencing.exceptions import (
    InvalidAnchor,
    NoSuchAnchor,
    PointerToNowhere,
    Unresolvable,
)
from referencing.jsonschema import DRAFT201909, DRAFT202012, specification_with

Node = dict[str, Any]
Schema = Node | bool

ELSEWHERE = "$elsewhere"  # stands for a `$ref` to another document, which is never fetched

_ONE = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_LIST = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_MAP = {"properties", "patternProperties", "dependencies", "dependentSchemas", "dependentRequired"}
_PLAIN = {
    *("type", "enum", "const", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("minLength", "maxLength", "pattern", "format", "$dynamicRef", "$recursiveRef"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_DEFINITIONS = "#/$defs/"


class Bundle:
    """Only keywords that constrain, and only definitions in use. Raises ValueError if malformed."""

    def __init__(self, document: Node) -> None:
        self._draft = specification_with(str(document.get("$schema")), default=DRAFT202012)
        self.ref_hides_siblings = self._draft not in (DRAFT201909, DRAFT202012)
        self.definitions: dict[str, Schema] = {}
        self._names: dict[int, str] = {}
        self._waiting: deque[tuple[str, Any, Any]] = deque()  # a queue, as chains can be long
        try:
            resolver = Registry[Any]().resolver_with_root(self._draft.create_resource(document))
            self.root = self._copy(document, resolver)
            while self._waiting:
                name, target, resolver = self._waiting.popleft()
                self.definitions[name] = self._copy(target, resolver)
        except (AttributeError, TypeError) as error:  # `referencing` trusts a schema's shape
            raise ValueError("a keyword of the schema has a value of the wrong type") from error

    def target(self, ref: str) -> Schema:
        return self.definitions[ref.removeprefix(_DEFINITIONS)]

    def _copy(self, schema: Any, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object, true or false")

        def child(value: Any) -> Schema:
            if not isinstance(value, dict):
                return self._copy(value, resolver)
            return self._copy(value, resolver.in_subresource(self._draft.create_resource(value)))

        node: Node = {}
        for keyword, value in schema.items():
            if keyword == "$ref":
                node |= self._reference(value, resolver)
            elif keyword in _LIST and (isinstance(value, list) or keyword not in _ONE):
                node[keyword] = [child(item) for item in value]
            elif keyword in _ONE:
                node[keyword] = child(value)
            elif keyword in _MAP:
                named = keyword.startswith("depend")  # these may list the names of properties
                node[keyword] = {
                    name: child({"required": item} if named and isinstance(item, list) else item)
                    for name, item in value.items()
                }
            elif keyword in _PLAIN and not (keyword == "required" and isinstance(value, bool)):
                node[keyword] = value
        return _modernized(node, schema)

    def _reference(self, ref: str, resolver: Any) -> Node:
        try:
            found = resolver.lookup(ref)
        except (PointerToNowhere, NoSuchAnchor, InvalidAnchor) as error:
            raise ValueError(f"the $ref {ref!r} points to nothing") from error
        except Unresolvable:
            return {ELSEWHERE: ref}
        if (name := self._names.get(id(found.contents))) is None:
            name = self._names[id(found.contents)] = str(len(self._names))
            self._waiting.append((name, found.contents, found.resolver))
        return {"$ref": _DEFINITIONS + name}


def _modernized(node: Node, original: Node) -> Node:
    if required := _required_elsewhere(original):
        node["required"] = list(dict.fromkeys([*node.get("required", ()), *required]))
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)  # draft 4 marks the bound itself
    return node


def _required_elsewhere(schema: Node) -> list[str]:
    """Draft 3's `"required": true`, and the property that OpenAPI tells a union apart by."""
    names = [
        name
        for name, value in schema.get("properties", {}).items()
        if isinstance(value, dict) and value.get("required") is True
    ]
    tag = schema.get("discriminator")
    if "oneOf" in schema and isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):
        names.append(tag["propertyName"])
    return names
