"""Finds the most of a schema that can be enforced, by trying its rewritten forms."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from headrace.engine.decoding.grammar_trial import TooComplexError
from headrace.engine.decoding.schemas.bundle import Bundle, Node
from headrace.engine.decoding.schemas.rewriting import Alternative, Rewriter

# Counts and not seconds, so that what is enforced does not depend on the server's load.
_MOST_TRIALS = 48
_MOST_TRIED_CHARACTERS = 600_000
_MOST_REHEARSALS = 200

Trial = Callable[[Node], ValueError | None]  # says why a schema cannot be enforced


class Fitted(NamedTuple):
    schema: Node
    passed_over: frozenset[str] = frozenset()


def may_fail_late(source: str) -> bool:
    """A pattern with a length limit can compile, and yet exhaust the lexer inside the string."""
    return '"pattern"' in source and '"maxLength"' in source


def fit(schema: Node, *, strict: bool, compiles: Trial, runs: Trial) -> Fitted:
    """`runs` also writes the start of a value. Raises ValueError if the schema cannot be served."""
    rehearsed: dict[str, ValueError | None] = {}

    def fault_of_part(node: Node) -> ValueError | None:
        if (key := json.dumps(node)) not in rehearsed:
            rehearsed[key] = (runs if len(rehearsed) < _MOST_REHEARSALS else compiles)(node)
        return rehearsed[key]

    fault = compiles(schema) or next(filter(None, map(fault_of_part, _limited(schema))), None)
    if fault is None:
        return Fitted(schema)
    try:
        rewriter = Rewriter(Bundle(schema), lambda node: fault_of_part(node) is None)
    except (AttributeError, TypeError) as error:  # a keyword's value has the wrong type
        raise fault from error
    rewritten, lost = rewriter.write(_most_that_compile(rewriter, compiles))
    if lost and strict:
        raise ValueError(f"{', '.join(sorted(lost))} cannot be enforced ({fault})")
    return Fitted(rewritten, frozenset(lost))


def _most_that_compile(rewriter: Rewriter, compiles: Trial) -> set[Alternative]:
    """From the loosest form, takes exact forms back in, halving each group that fails."""
    everything = rewriter.alternatives
    whole, _ = rewriter.write(set(everything))
    if (fault := compiles(whole)) is None:
        return set(everything)
    if not everything or (fault := compiles(rewriter.write(())[0])):
        raise fault
    exact: set[Alternative] = set()
    groups = deque(_halves(everything))
    for _ in range(min(_MOST_TRIALS, _MOST_TRIED_CHARACTERS // len(json.dumps(whole)))):
        if not groups:
            break
        group = groups.popleft()
        if (fault := compiles(rewriter.write(exact.union(group))[0])) is None:
            exact.update(group)
        elif isinstance(fault, TooComplexError):
            break  # that took seconds, and so would the next
        else:
            groups += _halves(group)
    return exact


def _halves(group: list[Alternative]) -> list[list[Alternative]]:
    middle = len(group) // 2
    return [group[:middle], group[middle:]] if middle else []


def _limited(value: Any) -> Iterator[Node]:
    """The strings that have both a pattern and a greatest length."""
    if isinstance(value, dict):
        if isinstance(value.get("pattern"), str) and isinstance(value.get("maxLength"), int):
            keywords = ("pattern", "minLength", "maxLength")
            yield {"type": "string", **{key: value[key] for key in keywords if key in value}}
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _limited(item)
