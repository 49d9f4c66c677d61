"""Rewrites each keyword that llguidance lacks: exactly if possible, and else more loosely."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.engine.decoding.schemas import strings
from headrace.engine.decoding.schemas.bundle import ELSEWHERE, Bundle, Node, Schema
from headrace.engine.decoding.schemas.logic import InexactError, Logic

_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_WIDEST = 2**63 - 1024  # llguidance reads a bound as a double, which must fit in an int64
_FEW = 100  # items or characters; a bound up to this needs no trial
_NOT_ENFORCED = {
    *("uniqueItems", "unevaluatedItems", "propertyNames", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
_READ_WITH_ANOTHER = {"then", "else", "minContains", "maxContains"}
_OF_STRINGS = ("format", "pattern", "minLength", "maxLength")


@dataclass(eq=False)
class Alternative:
    """Keywords for a node: `exact` if the whole schema compiles with them, and else `loose`."""

    exact: Node | None
    loose: Node
    lost: tuple[str, ...]  # the keywords that `loose` passes over


class Rewritten(list[Node | Alternative]):
    """A node, as groups of keywords in the order of the original's."""


class Rewriter:
    def __init__(self, bundle: Bundle, works: Callable[[Node], bool]) -> None:
        """`works` says whether a small schema can be enforced."""
        self.alternatives: list[Alternative] = []  # those that have an exact form
        self._bundle, self._works, self._logic = bundle, works, Logic(bundle)
        self._done: dict[int, tuple[Schema, Rewritten]] = {}  # by id, so it keeps the node alive
        self._root = self._rewrite(bundle.root)
        self._definitions = {name: self._rewrite(s) for name, s in bundle.definitions.items()}

    def write(self, exact: Collection[Alternative]) -> tuple[Node, set[str]]:
        """The schema with these alternatives in their exact form, and what it passes over."""
        lost: set[str] = set()

        def plain(value: Any) -> Any:
            if isinstance(value, Rewritten):
                node: Node = {}
                for group in value:
                    if isinstance(group, Alternative):
                        lost.update(() if group in exact else group.lost)
                        _merge(node, plain(group.exact if group in exact else group.loose))
                    else:
                        _merge(node, plain(group))
                return node
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            return [plain(item) for item in value] if isinstance(value, list) else value

        return plain(self._root) | {"$defs": plain(self._definitions)}, lost

    def _rewrite(self, schema: Schema) -> Rewritten:
        if isinstance(schema, bool):
            return Rewritten([] if schema else [{"allOf": [False]}])
        if id(schema) not in self._done:
            self._done[id(schema)] = schema, Rewritten(self._groups(schema))
        return self._done[id(schema)][1]

    def _either(self, exact: Node | None, loose: Node, *lost: str) -> Alternative:
        alternative = Alternative(exact, loose, lost)
        if exact is not None:
            self.alternatives.append(alternative)
        return alternative

    def _groups(self, node: Node) -> Iterator[Node | Alternative]:
        if "$ref" in node and len(node) > 1:
            yield from self._reference(node)
            return
        node = self._simplify(node)
        yield from self._string(node)
        last = []  # what only narrows comes last, so that properties keep their order
        for keyword, value in node.items():
            if keyword in ("not", "if", "oneOf") or keyword.startswith("depend"):
                last.append(self._logical(node, keyword))
            elif keyword in ("minProperties", "maxProperties"):
                last.append(self._either(_count(node, keyword), {}, keyword))
            elif group := self._keyword(node, keyword, value):
                yield group
        yield from last

    def _reference(self, node: Node) -> Iterator[Node | Alternative]:
        """llguidance cannot combine a recursive `$ref` with keywords beside it."""
        target = self._bundle.target(node["$ref"])
        known = target if isinstance(target, dict) else {}
        beside = {k: v for k, v in node.items() if k != "$ref" and (k, v) != ("type", known.get(k))}
        yield {"$ref": node["$ref"]}
        if beside and self._bundle.ref_hides_siblings:
            yield self._either({"allOf": [self._rewrite(beside)]}, {})
        elif beside:
            yield {"allOf": [self._rewrite(beside)]}

    def _simplify(self, node: Node) -> Node:
        """Without what says nothing, and with simpler keywords where they mean the same."""
        node = dict(node)
        if not node.get("uniqueItems", True):
            del node["uniqueItems"]
        if "if" in node and not node.keys() & {"then", "else"}:
            del node["if"]
        for unevaluated in ("unevaluatedProperties", "unevaluatedItems"):
            if node.get(unevaluated) in (True, {}):
                del node[unevaluated]
        if "unevaluatedProperties" in node and not node.keys() & _APPLICATORS:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        if "propertyNames" in node:
            with suppress(InexactError):
                node = self._without_property_names(node)
        return node

    def _without_property_names(self, node: Node) -> Node:
        rules: Node = {}
        for part in self._logic.conjuncts(node["propertyNames"]):
            for keyword, value in part.items():
                if (keyword, value) != ("type", "string") and keyword not in ("$ref", "allOf"):
                    if keyword in rules:
                        raise InexactError
                    rules[keyword] = value
        rest = {keyword: value for keyword, value in node.items() if keyword != "propertyNames"}
        if not rules:
            return rest
        if rest.get("properties") or rest.get("patternProperties"):
            raise InexactError
        values, closed = rest.get("additionalProperties", True), {"additionalProperties": False}
        if values is False:
            return rest
        if rules.keys() == {"enum"}:
            return rest | closed | {"properties": dict.fromkeys(map(str, rules["enum"]), values)}
        if rules.keys() <= {"minLength", "maxLength"}:
            lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
            rules = {"pattern": f"^(?s:.){{{lengths}}}$"}
        patterns, exact = strings.translate(rules.get("pattern", ""))
        if rules.keys() != {"pattern"} or not exact or len(patterns) > 1:
            raise InexactError
        return rest | closed | {"patternProperties": {patterns[0]: values}}

    def _keyword(self, node: Node, keyword: str, value: Any) -> Node | Alternative | None:
        match keyword:
            case _ if keyword == ELSEWHERE:
                return self._either(None, {}, "$ref")
            case "contains":
                return self._either(
                    None, {}, keyword, *node.keys() & {"minContains", "maxContains"}
                )
            case _ if keyword in _NOT_ENFORCED:
                return self._either(None, {}, keyword)
            case _ if keyword in _READ_WITH_ANOTHER or keyword in _OF_STRINGS:
                return None
            case "patternProperties":
                return self._patterned(node)
            case "additionalProperties" if "patternProperties" in node:
                return None
            case "properties":
                return {keyword: {name: self._child(part) for name, part in value.items()}}
            case "allOf" | "anyOf" | "prefixItems" | "items" if isinstance(value, list):
                return {keyword: [self._child(part) for part in value]}
            case "items" | "additionalItems" | "additionalProperties":
                return {keyword: self._child(value)}
        return self._bound(keyword, value)

    def _bound(self, keyword: str, value: Any) -> Node | Alternative:
        if keyword in _BOUNDS and value * _BOUNDS[keyword] > _WIDEST:
            return {keyword: _WIDEST * _BOUNDS[keyword]}
        if keyword in _BOUNDS or keyword == "multipleOf":
            usual = keyword in _BOUNDS and isinstance(value, int) and abs(value) < _WIDEST
            works = usual or self._works({"type": "number", keyword: value})
        else:
            many = keyword in ("minItems", "maxItems") and value > _FEW
            works = not many or self._works({"type": "array", keyword: value})
        return {keyword: value} if works else self._either(None, {}, keyword)

    def _child(self, schema: Schema) -> Rewritten | bool:
        return schema if isinstance(schema, bool) else self._rewrite(schema)

    def _logical(self, node: Node, keyword: str) -> Alternative:
        value = node[keyword]
        exact: Schema | None = None
        with suppress(InexactError):
            if keyword == "not":
                exact = self._logic.opposite(value)
            elif keyword == "if":
                exact = self._logic.conditional(node)
            elif keyword == "oneOf":
                exact = self._logic.exactly_one(node)
            else:
                exact = {"allOf": [_dependency(name, then) for name, then in value.items()]}
        loose = {"anyOf": value} if keyword == "oneOf" else {}
        if keyword == "oneOf" and exact == loose:
            return self._either(None, {"allOf": [self._rewrite(loose)]})
        lost = (keyword, *(node.keys() & {"then", "else"} if keyword == "if" else ()))
        # Wrapped, or its `properties` would count as the node's own.
        wrapped = None if exact is None else {"allOf": [self._child(exact)]}
        return self._either(wrapped, {"allOf": [self._rewrite(loose)]} if loose else {}, *lost)

    def _patterned(self, node: Node) -> Alternative:
        """Loosely, any other property may be what any of the patterns allows."""
        values = {key: self._child(part) for key, part in node["patternProperties"].items()}
        others = self._child(node.get("additionalProperties", True))
        translated = [strings.translate(key) for key in values]
        keys = [patterns[0] for patterns, whole in translated if whole and len(patterns) == 1]
        exact = None
        if len(set(keys)) == len(values):
            patterns = dict(zip(keys, values.values(), strict=True))
            exact = {"patternProperties": patterns, "additionalProperties": others}
        loose = {"additionalProperties": {"anyOf": [*values.values(), others]}}
        lost = node.keys() & {"patternProperties", "additionalProperties"}
        return self._either(exact, loose, *lost)

    def _string(self, node: Node) -> Iterator[Node | Alternative]:
        """Each keyword is kept if it works beside those before it."""
        kinds = node.get("type", "string")
        if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
            return
        kept: list[Any] = []
        for keyword in _OF_STRINGS:
            if keyword not in node:
                continue
            value = node[keyword]
            parts, exact = [{keyword: value}], True
            if keyword == "format" and value in strings.FORMATS:
                parts = [strings.FORMATS[value]]
            elif keyword == "pattern" and not strings.is_well_formed(value):
                yield {keyword: value}  # a mistake, which llguidance will name
                continue
            elif keyword == "pattern":
                patterns, exact = strings.translate(value)
                parts = [{keyword: pattern} for pattern in patterns]
            easy = keyword.endswith("Length") and not kept and value <= _FEW
            if easy or self._works({"type": "string", "allOf": kept + parts}):
                kept += [] if easy else parts
                yield {"allOf": parts}
            else:
                exact = False
            if not exact:
                yield self._either(None, {}, keyword)


def _dependency(name: str, then: Schema) -> Node:
    present = {"type": "object", "required": [name], "allOf": [then]}
    return {"anyOf": [{"properties": {name: False}}, present]}


def _count(node: Node, keyword: str) -> Node:
    """llguidance counts properties only if none is optional."""
    names = node.get("properties", {})
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    if keyword == "minProperties" and node[keyword] <= len(set(node.get("required", ()))):
        return {"allOf": []}
    if keyword == "minProperties" and node[keyword] == 1 and closed and names:
        return {"anyOf": [{"required": [name]} for name in names]}
    if keyword == "maxProperties" and closed and node[keyword] >= len(names):
        return {"allOf": []}
    return {keyword: node[keyword]}


def _merge(node: Node, group: Node) -> None:
    for keyword, value in group.items():
        if keyword == "allOf" or keyword in node:
            parts = value if keyword == "allOf" else [{keyword: value}]
            if parts:
                node["allOf"] = [*node.get("allOf", ()), *parts]
        else:
            node[keyword] = value
