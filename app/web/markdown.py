"""Markdown as a tree for the playground, parsed by pulldown-cmark through pyromark.

The tree holds no text, only ranges of the source's bytes. So the page can colour each token, and
nothing that a model writes can become markup.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyromark

from headrace.engine.errors import InvalidRequestError

MAX_BYTES = 3 << 16  # the page sends up to 65,536 UTF-16 units at a time
_MAX_EVENTS = 20_000
_MAX_DEPTH = 32

_OPTIONS = pyromark.Options.ENABLE_TABLES | pyromark.Options.ENABLE_STRIKETHROUGH
_TAGS = {
    "Paragraph": "p",
    "BlockQuote": "blockquote",
    "CodeBlock": "pre",
    "Item": "li",
    "Table": "table",
    "TableHead": "tr",
    "TableRow": "tr",
    "Emphasis": "em",
    "Strong": "strong",
    "Strikethrough": "del",
    "Link": "link",
    "Image": "link",
}
# What CommonMark would drop from a reply, though a model means it as text.
_LITERAL = re.compile(
    rb"""
      <                                # HTML
    | \\(?![*_`|\#~>])                 # a backslash that escapes no marker: a path, or LaTeX
    | (?<=\w)\*(?=\w) | (?<=\d)\*\*(?=\d)  # 2*3*4 and 2**3
    | __+                              # __init__
    | (?<=[\w\]])\[                    # handlers[0](event)
    | (?<=\]):                         # [1]: a source, which would be a link's definition
    | (?<=\s)-(?=\ ?\Z)                # a bullet that has just arrived, and not a heading's rule
    """,
    re.VERBOSE,
)
_CODE_SPAN = re.compile(rb"`[^`\n]+`")
_MASK = b"%"  # punctuation that means nothing in Markdown

Range = tuple[int, int]


@dataclass
class Element:
    tag: str  # HTML's name for it, or "link" or "address"
    start: int
    end: int
    detail: str | int | None = None  # a code block's language, a list's start, a cell's alignment
    children: list["Element | Range"] = field(default_factory=list)


def parse(source: bytes) -> list[Element]:
    """Returns the top-level blocks of a text in UTF-8."""
    if len(source) > MAX_BYTES:
        raise InvalidRequestError(f"a text of more than {MAX_BYTES} bytes is not formatted")
    tree = _TreeBuilder(source)
    events = pyromark.events_with_range(_masked(source).decode(errors="replace"), options=_OPTIONS)
    for count, (event, place) in enumerate(events):
        if count > _MAX_EVENTS or len(tree.open) > _MAX_DEPTH:
            raise InvalidRequestError("the text has too much Markdown to be formatted")
        tree.add(*_variant(event), place["start"], place["end"])
    return [block for block in tree.open[0].children if isinstance(block, Element)]


def _masked(source: bytes) -> bytes:
    """Hides from the parser what must stay as written. No byte changes its place."""
    source = _LITERAL.sub(lambda match: _MASK * len(match[0]), source)
    return _CODE_SPAN.sub(lambda match: match[0].replace(b"|", _MASK), source)  # in a table's cell


def _variant(value: Any) -> tuple[str, Any]:
    """Splits one of pyromark's enums into its name and its content."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


class _TreeBuilder:
    def __init__(self, source: bytes) -> None:
        self.open = [Element("div", 0, len(source))]
        self._source = source
        self._alignments: tuple[str, ...] = ()  # of the open table's columns

    def add(self, kind: str, content: Any, start: int, end: int) -> None:
        children = self.open[-1].children
        match kind:
            case "Start":
                tag, detail = self._describe(*_variant(content))
                children.append(element := Element(tag, start, end, detail))
                self.open.append(element)
            case "End":
                self._close(self.open.pop())
            case "Rule":
                children.append(Element("hr", start, end))
            case "Code":
                children.append(Element("code", start, end, None, [*self._code(start, end)]))
            case "SoftBreak" | "HardBreak":
                children.append((end - 1, end))
            case _:
                children.append((start, end))

    def _describe(self, name: str, content: Any) -> tuple[str, str | int | None]:
        match name:
            case "Heading":  # below the page's own headings
                return f"h{min(6, int(content['level'][1]) + 2)}", None
            case "List":
                return "ul" if content is None else "ol", content
            case "CodeBlock":
                return "pre", (_variant(content)[1] or "").partition(" ")[0]
            case "Table":
                self._alignments = content
            case "TableCell":
                table, row = self.open[-2:]
                alignment = self._alignments[len(row.children)].lower()
                return "th" if len(table.children) == 1 else "td", alignment
        return _TAGS[name], None

    def _close(self, element: Element) -> None:
        """Adds what the parser left out of an element, so that no text is lost."""
        last = element.children[-1] if element.children else (element.start, element.start)
        shown = last.end if isinstance(last, Element) else last[1]
        if element.tag == "link":
            start = self._source.find(b"](", shown, element.end) + 1
            element.children.append(_leaf("address", start, element.end))
        elif element.tag == "tr":  # the cells past the header's
            rest = self._source[shown : element.end]
            if cells := rest.strip(b"| \t\r\n"):
                start = shown + rest.index(cells)
                element.children.append(_leaf("td", start, start + len(cells)))

    def _code(self, start: int, end: int) -> Iterator[Range]:
        """Yields the inside of a code span. In a table, that is without a bar's backslash."""
        span = self._source[start:end]
        fence = len(span) - len(span.lstrip(b"`"))
        inside = span[fence:-fence]
        if inside.strip() and inside.startswith(b" ") and inside.endswith(b" "):
            fence += 1  # such padding lets code begin or end with a backtick
        start, end = start + fence, end - fence
        if any(element.tag == "table" for element in self.open):
            while (escape := self._source.find(b"\\|", start, end)) >= 0:
                yield start, escape
                start = escape + 1
        yield start, end


def _leaf(tag: str, start: int, end: int) -> Element:
    return Element(tag, start, end, None, [(start, end)])
