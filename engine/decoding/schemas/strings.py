"""JavaScript's patterns and further formats, in the syntax of Rust's `regex`."""

import re
from typing import Any

_URI_CHARACTERS = r"([A-Za-z0-9._~!$&'()*+,;=@/-]|%[0-9A-Fa-f]{2})"
_URI_TAIL = rf"({_URI_CHARACTERS}|[:?])*"
_RELATIVE = rf"^({_URI_CHARACTERS}*)(\?{_URI_TAIL})?(#{_URI_TAIL})?$"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE}]}
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}

# Formats that llguidance lacks, as schemas. The empty ones say nothing about the text.
FORMATS: dict[str, dict[str, Any]] = {
    "url": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "byte": _BASE64,
    "base64": _BASE64,
    "guid": {"format": "uuid"},
    **{
        f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{name: {} for name in ("", "binary", "password", "path", "string", "text", "textarea")},
    **{name: {} for name in ("int32", "int64", "uint32", "uint64", "float", "double")},
}

_PIECE = re.compile(
    r"\\[pPxu]\{\w[\w=]*\}|\\k<\w+>|\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(r"\\[pPxu]\{\w[\w=]*\}|\\.|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\[dDsSwW]")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_RESPELLED = {
    "{": r"\{",
    "}": r"\}",
    "[^]": "(?s:.)",
    "[]": r"[^\s\S]",
    r"\0": r"\x00",
    r"\<": "<",
    r"\>": ">",
    r"\Z": "$",
}


def is_well_formed(pattern: str) -> bool:
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if depth < 0 or piece == "[":
            return False
    return depth == 0


def translate(pattern: str) -> tuple[list[str], bool]:
    """Patterns that a text must all match, and whether they say all that this one does.

    A look-ahead at the very start is a pattern of its own. Other assertions are left out.
    """
    pieces = _PIECE.findall(pattern)
    kept: list[str] = []
    patterns: list[str] = []
    exact, at = True, 0
    while at < len(pieces):
        piece, end = pieces[at], at
        if piece in _LOOK_AROUND:
            end = _group_end(pieces, at)
            if piece == "(?=" and kept == ["^"] and not _has_branches(pieces):
                more, whole = translate(f"^(?:{''.join(pieces[at + 1 : end])})")
                patterns, exact = patterns + more, exact and whole
            else:
                exact = False
        elif piece in (r"\b", r"\B"):
            exact = False
        elif _BACK_REFERENCE.fullmatch(piece):
            kept.append("(?s:.*)")
            exact = False
        else:
            kept.append(_RESPELLED.get(piece) or (_class(piece) if piece[0] == "[" else piece))
        at = end + 1
    return ["".join(kept), *patterns], exact


def _group_end(pieces: list[str], start: int) -> int:
    depth = 0
    for at in range(start, len(pieces)):
        depth += pieces[at].startswith("(") - (pieces[at] == ")")
        if depth == 0:
            break
    return at


def _has_branches(pieces: list[str]) -> bool:
    at = 0
    while at < len(pieces) and pieces[at] != "|":
        at = _group_end(pieces, at) + 1
    return at < len(pieces)


def _class(piece: str) -> str:
    """In Rust a class may nest and intersect others, and a range cannot end in a shorthand."""
    items = _IN_CLASS.findall(piece[1:-1])
    for at, item in enumerate(items):
        neighbours = items[max(0, at - 1) : at + 2]
        if item in "[&~" or (item == "-" and any(map(_SHORTHAND.fullmatch, neighbours))):
            items[at] = "\\" + item
        elif item in (r"\b", r"\0", r"\<", r"\>"):
            items[at] = _RESPELLED.get(item, r"\x08")
    return f"[{''.join(items)}]"
