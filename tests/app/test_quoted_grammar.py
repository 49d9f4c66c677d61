"""A custom tool's recursive grammar takes the same texts inside a JSON string as outside one."""

import itertools
import json

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headrace.app.chat.quoted_grammar import quoted_grammar
from headrace.engine.params import Grammar


class Bytes:
    bos_token_id, eos_token_id = None, 256
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text):
        return list(text)


def takes(start, text):
    matcher, data = start.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@pytest.mark.parametrize(
    "lark",
    [
        r'start: /.*/ "\n" start?',
        r'start: "+" /(.+)/ LF start?' "\n%import common.LF",
        r'start: line "\n" | "+" start "\n"' "\nline: TEXT\n" r"TEXT: /a[^\n+]*/",
        r'start: /[^"]*/ "\"" start?',
        r"start: /\+|a[^+]*/ start?",
    ],
)
def test_every_short_text_gets_the_same_verdict(lark):
    vocabulary = LLTokenizer(TokenizerWrapper(Bytes()))
    plain, quoted = (
        LLMatcher(vocabulary, source, log_level=0)
        for source in (lark, quoted_grammar(Grammar("grammar", lark)))
    )
    texts = ["".join(each) for n in range(5) for each in itertools.product('a+"\\\n', repeat=n)]
    wanted = [text for text in texts if takes(plain, text)]
    assert wanted
    assert [text for text in texts if takes(quoted, json.dumps(text)[1:-1])] == wanted
