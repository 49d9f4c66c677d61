"""The server's half of the playground's Markdown, with no browser."""

import re

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.app.web.markdown import MAX_BYTES, parse

PATH = "/playground/markdown"


def outline(text):
    """The tree as text, with each element as tag(children)."""
    source = text.encode()

    def spell(node):
        if isinstance(node, tuple):
            return source[slice(*node)].decode()
        return f"{node.tag}({''.join(map(spell, node.children))})"

    return "".join(map(spell, parse(source)))


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 * 4, 2*3*4, a*b*c and 2**3 + 4**5",
        r"C:\Users\.ssh, \\host\share, \(x\) and \[ \{y\} \] and a last \ ".strip(),
        "make \\\nall",
        "<div>\n<script>alert(1)</script> <http://a.b> &amp; <!-- c -->",
        "__init__ and handlers[0](event)",
        "[1]: http://127.0.0.1/source",
        "Steps:\n-",
    ],
)
def test_what_a_model_means_as_text_stays_as_written(text):
    assert outline(text) == f"p({text})"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("|| b |", "td()td(b)"),
        ("| a ||", "td(a)td()"),
        ("| `x || y` | or |", "td(code(x || y))td(or)"),
        (r"| `x \|\| y` | \| |", "td(code(x || y))td(|)"),
        (r"| a\ | b\c |", r"td(a\)td(b\c)"),
        ("| x || y | or |", "td(x)td()td(y | or)"),
        ("| a |", "td(a)td()"),
    ],
)
def test_a_table_keeps_its_columns_and_its_text(row, cells):
    assert outline(f"| A | B |\n|---|---|\n{row}\n") == f"table(tr(th(A)th(B))tr({cells}))"


def test_markdown_among_html_and_a_links_address():
    assert outline('<p>\n**é** `` `a` `` [*b*](c "d") ![](e)') == (
        'p(<p>\nstrong(é) code(`a`) link(em(b)address((c "d"))) link(address((e))))'
    )


PIECES = [*"*_`~|\\<>[]()!#-:&; \n\n\t🦩é", "x", "x", "**", "```\n", "- ", "|-|-|\n", "](", "\r\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_no_letter_is_lost_or_repeated(text):
    # What follows a fence on its line is the code's language, which is not a range.
    text = re.sub(r"(```|~~~)[^\r\n]*", r"\1", text)
    assert re.findall("[x🦩é]", outline(text)) == re.findall("[x🦩é]", text)


def test_the_route_needs_a_key_and_refuses_what_would_cost_much(server):
    assert httpx.post(server.url + PATH, content="a", trust_env=False).status_code == 401
    assert server.http.post(PATH, content=b"\xff*a*").status_code == 200
    for text in ["a" * (MAX_BYTES + 1), "*a* " * 40_000, ">" * 1000]:
        reply = server.http.post(PATH, content=text)
        assert reply.status_code == 400
        assert "formatted" in reply.json()["error"]["message"]
