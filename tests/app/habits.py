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


def _with_calls(call):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}" + _OPEN
    )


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

# A format that only its `response_template` describes.
OWN_FORMAT = _with_calls("<|call|>{{ f.name }}:{{ f.arguments | tojson }}<|done|>")
OWN_RESPONSE_TEMPLATE = {
    "start_anchor": _OPEN,
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+):",
            "close": "<|done|>",
            "content": "json",
            "repeats": True,
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"close": "<|im_end|>"},
    },
}
