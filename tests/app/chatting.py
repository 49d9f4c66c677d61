"""Tiny models of several families, a way to put words in their mouths, and strict readers."""

import contextlib
import json

import numpy as np
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.schemas import DIGIT, record
from tests.tiny import EOS, SPECIAL, VOCAB, save_llama

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Weather?"}]
CITY = record(city={"enum": ["Paris", "Rome"]}, days=DIGIT)
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": CITY}
CLOCK = {"name": "clock"}
PARIS = '{"city": "Paris", "days": 2}'

HERMES_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif eager %}<think>{% endif %}{% endif %}"""

LLAMA3_TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant:"""

MISTRAL_TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.tool_calls is defined %}[TOOL_CALLS] [{% for call in m.tool_calls %}
{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ '' if loop.last else ', ' }}
{%- endfor %}]<|im_end|>
{% else %}{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}<|im_end|>{% endif %}{% endfor %}"""

# The template, its plain added tokens, and its special ones.
FAMILIES = {
    "hermes": (HERMES_TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"], []),
    "llama3_json": (LLAMA3_TEMPLATE, [], ["<|python_tag|>"]),
    "mistral": (MISTRAL_TEMPLATE, [], ["[TOOL_CALLS]"]),
}


def save_template(folder, template, added, special, **config):
    """Saves a tiny model that has this template, and these plain and special tokens."""
    special = [token for token in special if token not in SPECIAL]
    save_llama(folder, vocab_size=VOCAB + len(added) + len(special), **config)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(added)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_family(folder, name):
    return save_template(folder, *FAMILIES[name])


class Script:
    """A constraint that allows one token at a time, and only if the request's grammar does."""

    def __init__(self, tokens, words, grammar):
        self._tokens, self._words, self._grammar = tokens, words, grammar
        self.passed_over = grammar.passed_over if grammar else ()

    @property
    def finished(self):
        return bool(self._grammar and self._grammar.finished)

    def mask(self):
        mask, token = np.zeros(self._words, np.uint32), self._tokens[0]
        mask[token // 32] = 1 << token % 32
        return mask & self._grammar.mask() if self._grammar else mask

    def advance(self, token):
        self._tokens = self._tokens[1:]
        if self._grammar:
            self._grammar.advance(token)

    def fork(self):
        return Script(self._tokens, self._words, self._grammar and self._grammar.fork())


@contextlib.contextmanager
def saying(server, *texts):
    """The model says each text in turn, then the last again. One that a grammar forbids fails."""
    engine, inputs = server.engine, server.engine.core.inputs
    scripts, grammars = [[*engine.tokenizer.encode(t), EOS] for t in texts], inputs.constraints

    class Scripts:
        async def create(self, *request):
            tokens = scripts.pop(0) if len(scripts) > 1 else scripts[0]
            return Script(tokens, -(-engine.info.vocab_size // 32), await grammars.create(*request))

    inputs.constraints = Scripts()
    try:
        yield
    finally:
        inputs.constraints = grammars


def tools(*functions, **fields):
    return [{"type": "function", "function": function | fields} for function in functions]


def complete(server, **body):
    reply = server.http.post(CHAT, json={"messages": ASK} | body)
    assert reply.status_code == 200, reply.text
    return ChatCompletion.model_validate_json(reply.text, strict=True)


def chunks(server, **body):
    *events, done = server.events(CHAT, {"messages": ASK} | body)
    assert done == "[DONE]"
    return [ChatCompletionChunk.model_validate_json(json.dumps(e), strict=True) for e in events]


def both_ways(server, **body):
    """The choices, as plain values, after checking that the stream adds up to the whole reply."""
    body = {"seed": 1} | body
    whole = [
        {
            "content": choice.message.content or "",
            "reasoning": getattr(choice.message, "reasoning_content", ""),
            "calls": [
                [c.function.name, c.function.arguments] for c in choice.message.tool_calls or ()
            ],
            "logprobs": choice.logprobs.content if choice.logprobs else [],
            "finish": choice.finish_reason,
        }
        for choice in complete(server, **body).choices
    ]
    streamed = {}
    for chunk in chunks(server, **body):
        for choice in chunk.choices:
            assert (choice.delta.role is None) == (choice.index in streamed)
            blank = {"content": "", "reasoning": "", "calls": [], "logprobs": [], "finish": None}
            _add(streamed.setdefault(choice.index, blank), choice)
    assert streamed == dict(enumerate(whole))
    return whole


def _add(sum_, choice):
    assert sum_["finish"] is None
    sum_["finish"] = choice.finish_reason
    sum_["content"] += choice.delta.content or ""
    sum_["reasoning"] += getattr(choice.delta, "reasoning_content", "")
    sum_["logprobs"] += choice.logprobs.content if choice.logprobs else []
    for call in choice.delta.tool_calls or ():
        opens = call.index == len(sum_["calls"])
        assert (call.type, bool(call.id), bool(call.function.name)) == ("function", opens, opens)
        if opens:
            sum_["calls"].append([call.function.name, ""])
        sum_["calls"][call.index][1] += call.function.arguments


def prompt_ids(server, **body):
    return complete(server, max_tokens=1, return_token_ids=True, **body).prompt_token_ids


def prompt_text(server, **body):
    return server.engine.tokenizer.decode(prompt_ids(server, **body))


def refusal(server, path=CHAT, status=400, **body):
    reply = server.http.post(path, json=({"messages": ASK} if path == CHAT else {}) | body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]
