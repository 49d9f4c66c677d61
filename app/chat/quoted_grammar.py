"""Rewrites a custom tool's grammar to match the same texts as they stand inside a JSON string.

Models are trained to call functions, so a custom tool is a function with one string argument.
"""

import functools
import graphlib
import json

import regex

from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar

_ESCAPED = [*map(chr, range(0x20)), '"', "\\"]
_UNESCAPED = r'[^\x00-\x1F"\\]'
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LARK_TOKEN = regex.compile(
    rf"""(?P<comment>(?://|\#)[^\n]*)
    | %import\s+common\s*(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<names>[\w\s,]*)\))
    | (?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING})
    | (?P<string>{_STRING})(?P<folded>i\b)?
    | /(?P<pattern>(?:[^/\\\n]|\\.)+)/(?P<flags>[imsux]*)
    | (?P<unsupported>%(?:json|regex|lark)|~\s*[/"(A-Z])""",
    regex.VERBOSE,
)
_REGEX_TOKEN = regex.compile(
    r"""\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]+))?(?P<scope>[:)])
    | (?P<open>\((?:\?P?<\w+>)?) | (?P<close>\))
    | (?P<syntax>[|*+?^$]|\{\d+(?:,\d*)?\}|\\[AzbB])
    | (?P<set>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\])
    | \\[pPxu]\{[^}]*\} | \\[pP]\w | \\x\w\w | \\u\w{4} | \\. | .""",
    regex.VERBOSE | regex.DOTALL,
)
_RULE_TOKEN = regex.compile(
    rf"""{_STRING}i? | /(?:[^/\\\n]|\\.)+/ | %import.* | ->\s*\w+
    | (?P<lexed>%\w+|\w\[|<)
    | ^[ \t]*[?!]?(?P<defined>_?[a-z]\w*)(?:\.\d+)?[ \t]*: | \b(?P<used>_?[a-z]\w*)\b(?!\[)""",
    regex.VERBOSE | regex.MULTILINE,
)
_PATTERN = r"(?:[^/\\\n]|\\.)+"
_NAMED_PATTERN = regex.compile(
    rf"^[ \t]*(_?[A-Z]\w*)[ \t]*:[ \t]*/({_PATTERN})/[ \t]*$(?!\s*\|)", regex.MULTILINE
)
_BODY_TOKEN = regex.compile(
    rf"""{_STRING} | /(?P<pattern>{_PATTERN})/ | %import.*
    | ^[ \t]*[?!]?(?P<defined>\w+)(?:\.\d+)?[ \t]*[:\[] | \b(?P<used>_?[A-Z]\w*)""",
    regex.VERBOSE | regex.MULTILINE,
)
# What `_atom` writes for an atom that can match an escape, repeated at the end of a pattern.
_OPEN_END = regex.compile(
    rf"(?P<atom>\(\?:(?P<plain>\[.*&&{regex.escape(_UNESCAPED)}\])\|(?P<escapes>[^()]*)\))"
    r"(?P<repeat>[*+])(?P<closers>\)*)"
)
# Those of Lark's common terminals that can match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\x2F\x2F[^\n]*",
    "C_COMMENT": r"\x2F\*([^*]|\*+[^*\x2F])*\*+\x2F",
    "SQL_COMMENT": r"--[^\n]*",
}
_LONGEST = 50_000  # characters; each atom is compiled here


def quoted_grammar(grammar: Grammar) -> str:
    """Lark, from a regex or from Lark."""
    try:
        if len(grammar.source) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST} characters")
        if grammar.kind == "regex":
            return f"start: /{_pattern(grammar.source)}/"
        lark = _LARK_TOKEN.sub(_lark_token, grammar.source)
        return _as_one_terminal(lark) or _with_open_ends_split(lark)
    except (ValueError, TypeError, regex.error) as error:
        message = f"a custom tool's grammar is invalid or unsupported: {error}"
        raise InvalidRequestError(message, "tools") from error


def _as_one_terminal(lark: str) -> str | None:
    """The same grammar with each rule as a terminal, if it needs no recursion and no lexer.

    The lexer never backs up, and all escapes begin alike: after `.*`, it would take the backslash
    of a line break for that of a quote. Within one terminal there is nothing to take back.
    """
    uses: dict[str, set[str]] = {}
    latest: set[str] = set()
    for token in _RULE_TOKEN.finditer(lark):
        if token["lexed"]:
            return None
        if token["defined"]:
            latest = uses.setdefault(token["defined"], set())
        elif token["used"]:
            latest.add(token["used"])
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return None

    def rename(token: "regex.Match[str]") -> str:
        if name := token["defined"] or token["used"]:
            return f"RULE_{name.upper()}{':' if token['defined'] else ''}"
        return "" if token[0].startswith("->") else str(token[0])

    return f"start: RULE_START\n{_RULE_TOKEN.sub(rename, lark)}"


def _with_open_ends_split(lark: str) -> str:
    """The same grammar, where each escape in a terminal's closing `.*` starts a lexeme of its own.

    At a backslash the lexer then weighs going on against all that may follow the terminal.
    """
    if "%ignore" in lark:  # ignored text would be let in between the pieces
        return lark
    named = dict(_NAMED_PATTERN.findall(lark))
    in_rule = False

    def split(token: "regex.Match[str]") -> str:
        nonlocal in_rule
        if token["defined"]:
            in_rule = token["defined"].islower() and token[0].endswith(":")  # and no [lazy]
        pattern = token["pattern"] or named.get(token["used"])
        return (in_rule and pattern and _split_open_end(pattern)) or str(token[0])

    return str(_BODY_TOKEN.sub(split, lark))


@functools.lru_cache(64)  # a named terminal is met at each use
def _split_open_end(pattern: str) -> str | None:
    """An expression for a rule, if every match of the pattern ends in one such repeated atom."""
    start = pattern.rfind("(?:[")
    before, end = pattern[:start], _OPEN_END.fullmatch(pattern, max(start, 0))
    if end is None or regex.search(r"\(\?\w*i", before) or _is_an_alternative(before):
        return None
    plain, first = end["plain"], end["atom"] if end["repeat"] == "+" else ""
    return f"(/{before}{first}{plain}*{end['closers']}/ (/(?:{end['escapes']}){plain}*/)*)"


def _is_an_alternative(before: str) -> bool:
    """Whether the start of a pattern has a `|` at the top, or in a group that is still open."""
    has_bar, sets = [False], 0
    for piece in regex.findall(r"\\.|.", before):
        sets = max(0, sets + (piece == "[") - (piece == "]"))
        if not sets and piece == "(":
            has_bar.append(False)
        elif not sets and piece == ")":
            has_bar = has_bar[:-1] or [True]
        elif not sets and piece == "|":
            has_bar[-1] = True
    return any(has_bar) or sets > 0


def _lark_token(token: "regex.Match[str]") -> str:
    if token["comment"]:
        return ""
    if token["unsupported"]:
        raise ValueError(f"it uses {token[0]}")
    if token["string"]:
        return json.dumps(_escape(json.loads(token["string"])), ensure_ascii=False) + (
            token["folded"] or ""
        )
    if token["low"]:
        low, high = (ord(json.loads(token[end])) for end in ("low", "high"))
        return "/" + _pattern(f"[\\U{low:08X}-\\U{high:08X}]") + "/"
    if token["pattern"]:
        flags = f"(?{token['flags']})" if token["flags"] else ""
        return f"/{_pattern(flags + token['pattern'])}/"
    names = [token["name"]] if token["name"] else token["names"].replace(",", " ").split()
    return "\n".join(
        f"{token['alias'] or name}: /{_pattern(_COMMON[name])}/"
        if name in _COMMON
        else f"%import common.{name} -> {token['alias'] or name}"
        for name in names
    )


def _pattern(source: str) -> str:
    """Each atom that can match an escaped character matches its escape instead."""
    dot_all, written = [False], []  # for each open group
    for token in _REGEX_TOKEN.finditer(source):
        text = token[0]
        if token["scope"]:
            if "x" in token["on"]:
                raise ValueError("it uses the flag x")
            state = ("s" in token["on"] or dot_all[-1]) and "s" not in (token["off"] or "")
            dot_all[-1:] = [dot_all[-1], state] if token["scope"] == ":" else [state]
        elif token["open"]:
            dot_all.append(dot_all[-1])
        elif token["close"]:
            dot_all = dot_all[:-1] or dot_all
        elif not token["syntax"]:
            text = _atom((r"[\s\S]" if dot_all[-1] else r"[^\n]") if text == "." else text)
        written.append(text)
    return "".join(written)


def _atom(atom: str) -> str:
    atom = regex.sub(r"\\[xu]\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", atom)
    matches = regex.compile(atom).fullmatch
    escapes = [_escape(c).replace("\\", r"\\") for c in _ESCAPED if matches(c)]
    # Lark ends a pattern at a slash or a line break, and reads \d as ASCII digits elsewhere too.
    atom = regex.sub(r"\\.|[/\n]", lambda found: _LARK_SAFE.get(found[0], found[0]), atom)
    return f"(?:[{atom}&&{_UNESCAPED}]|{'|'.join(escapes)})" if escapes else atom


_LARK_SAFE = {"/": r"\x2F", r"\/": r"\x2F", "\n": r"\n", r"\d": "[0-9]"}


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
