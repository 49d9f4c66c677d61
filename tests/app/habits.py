"""Small chat templates, each with the habits of a real family's."""

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
_OPEN = "<|im_start|>assistant\n"

# Gemma 3: one system message, folded into the first turn, and strictly alternating roles.
ALTERNATING = (
    "{% set led = messages[0].role == 'system' %}{{ messages[0].content if led }}"
    "{% for m in messages[1 if led else 0:] %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}"
    "{% endif %}" + _TURN + "{% endfor %}" + _OPEN
)
# The distills of R1.
LAST_SYSTEM = (
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages if m.role != 'system' %}" + _TURN + "{% endfor %}" + _OPEN
)
# SmolLM3.
FIRST_SYSTEM = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    + _TURN
    + "{% endif %}{% endfor %}"
    + _OPEN
)
# Mistral Nemo: the system text only before a final user message, and none beside a call.
NEMO = """\
{% set led = messages[0].role == 'system' %}{% set rest = messages[1 if led else 0:] %}
{% for m in rest if m.role != 'tool' and m.tool_calls is not defined %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}
{% endfor %}
{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in rest %}
{% if m.role == 'user' %}[INST]{{ messages[0].content if led and loop.last }}{{ m.content }}[/INST]
{% elif m.tool_calls is defined %}
[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}
{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}
{% elif m.role == 'assistant' %}{{ m.content }}
{% else %}{{ raise_exception('no such role here') }}{% endif %}
{% endfor %}"""
LAST_MESSAGE = "{{ messages[-1].content }}"


def _with_calls(call, opening="", separator="", closing="", before="{{ m.content }}"):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}{{ '\\n' }}" + before + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}{% if loop.first %}"
        + opening
        + "{% else %}"
        + separator
        + "{% endif %}"
        + call
        + "{% if loop.last %}"
        + closing
        + "{% endif %}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}" + _OPEN + "{% endif %}"
    )


_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_EACH = "{% for k, v in f.arguments | items %}"
_VALUE = "{{ v if v is string else v | tojson }}"
QWEN3_CODER = _with_calls(
    "<tool_call>\n<function={{ f.name }}>\n"
    + _EACH
    + "<parameter={{ k }}>\n"
    + _VALUE
    + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
GLM45 = _with_calls(
    "<tool_call>{{ f.name }}\n"
    + _EACH
    + "<arg_key>{{ k }}</arg_key>\n<arg_value>"
    + _VALUE
    + "</arg_value>\n{% endfor %}</tool_call>"
)
GLM47 = _with_calls(
    "<tool_call>{{ f.name }}"
    + _EACH
    + "<arg_key>{{ k }}</arg_key><arg_value>"
    + _VALUE
    + "</arg_value>{% endfor %}</tool_call>"
)
DEVSTRAL = _with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")


# The rest have real families' shapes, with markers that no model has.
# DeepSeek: a section of calls, in which each argument says whether it is a string.
TYPED_TAGS = _with_calls(
    '<do what="{{ f.name }}">\n'
    + _EACH
    + '<with it="{{ k }}" text="{{ (v is string) | tojson }}">'
    + _VALUE
    + "</with>\n{% endfor %}</do>\n",
    opening="<|my| deeds>\n",
    closing="</|my| deeds>",
    before=_THOUGHT + "{{ m.content }}",
)
# LFM: a Python list.
PYTHONIC = _with_calls(
    "{{ f.name }}("
    + _EACH
    + "{{ k }}={{ v | tojson if v is mapping else '%r' % (v,) }}{{ ', ' if not loop.last }}"
    + "{% endfor %})",
    opening="<|run|>[",
    separator=", ",
    closing="]<|ran|>",
)
# Gemma 4: sorted keys with no quotes, and a token around strings.
BRACES = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}"
    "{ {%- for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + _with_calls(
    "<|use>call:{{ f.name }}{{ show(f.arguments) }}<use|>",
    before="{% if m.reasoning %}<|aside>note\n{{ m.reasoning }}<aside|>{% endif %}{{ m.content }}",
)
# Kimi: only the id holds the name.
NAMED_IDS = _with_calls(
    "<|one|>{{ c.id }}<|with|>{{ f.arguments | tojson }}<|eno|>",
    opening="<|all|>",
    closing="<|lla|>",
    before=_THOUGHT + "{{ m.content }}",
)
# Mistral Small: ids of nine characters, no text beside a call, and alternating roles.
SHORT_IDS = """\
{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}
{% endfor %}
{{ tools | tojson if tools }}
{%- for m in messages %}
{% for c in m.tool_calls %}{{ raise_exception('nine') if c.id | length != 9 }}
{{- '[DO]' ~ c.function.name ~ '[ID]' ~ c.id ~ '[WITH]' ~ c.function.arguments | tojson }}
{%- else %}{{ '[INST]' if m.role != 'assistant' }}{{ m.content }}{% endfor %}<|im_end|>
{%- endfor %}"""
# Ministral: a thought is a part of the content.
THOUGHT_PARTS = _with_calls(
    "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    before="{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[MUSE]' ~ p.thinking ~ '[/MUSE]' }}"
    "{% endfor %}{% endif %}",
)
# Inkling: the thought, the text and each call are messages, and another token ends the turn.
MESSAGES = """\
{{ tools | tojson if tools }}
{%- for m in messages %}{% set from = '<|' ~ m.role ~ '|>' %}
{% if m.reasoning_content %}{{ from }}<|muse|>{{ m.reasoning_content }}<|over|>{% endif %}
{% if m.content %}{{ from }}<|say|>{{ m.content }}<|over|>{% endif %}
{% for c in m.tool_calls %}{% set f = c.function %}
{{ from }}{{ f.name }}<|do|>{"name":"{{ f.name }}","args":{{ f.arguments | tojson }}}<|over|>
{%- endfor %}{{ '<|out|>' if m.role == 'assistant' }}
{%- endfor %}"""
# Granite 3.3: it tells the model how to call, and takes calls back only as text.
TOLD = (
    "{% if tools %}Reply with <|tool_call|> and a list, after any <think></think>."
    "{{ tools | tojson }}{% endif %}{% for m in messages %}" + _TURN + "{% endfor %}"
    "{% if add_generation_prompt %}" + _OPEN + "{% endif %}"
)

CALLING = {
    name: globals()[name]
    for name in (
        *("QWEN3_CODER", "GLM45", "GLM47", "DEVSTRAL", "TYPED_TAGS", "PYTHONIC", "BRACES"),
        *("NAMED_IDS", "SHORT_IDS", "THOUGHT_PARTS", "MESSAGES", "TOLD"),
    )
}
