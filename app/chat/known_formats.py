"""The formats that have names: those that flags choose, and those that a template shows in part.

A model needs no entry here. Its format is found by rendering its template: see `format_probe`.
"""

from dataclasses import replace
from itertools import product

from headrace.app.chat.markup import ID, NAME
from headrace.app.chat.reply_format import ArgumentFormat, CallFormat, ReplyFormat
from headrace.engine.errors import StartupError
from headrace.engine.params import Reasoning

_OBJECT = f'{{"name": "{NAME}", "arguments": '
_LLAMA_OBJECT = _OBJECT.replace("arguments", "parameters")

HERMES = CallFormat(head=f"<tool_call>\n{_OBJECT}", tail="}\n</tool_call>", separator="\n")
MISTRAL = CallFormat(opening="[TOOL_CALLS][", head=_OBJECT, tail="}", separator=", ", closing="]")
GRANITE = replace(MISTRAL, opening="<|tool_call|>[")
LLAMA3 = CallFormat(
    head=_LLAMA_OBJECT,
    other_heads=(f"<|python_tag|>{_LLAMA_OBJECT}",),
    tail="}",
    separator="; ",
    parallel=False,
)
QWEN3_CODER = CallFormat(
    head=f"<tool_call>\n<function={NAME}>\n",
    slips=(f"<function={NAME}>\n",),
    arguments=ArgumentFormat(key="<parameter=", assign=">\n", end="\n</parameter>\n"),
    tail="</function>\n</tool_call>",
    separator="\n",
)
GLM45 = CallFormat(
    head=f"<tool_call>{NAME}\n",
    arguments=ArgumentFormat(
        key="<arg_key>", assign="</arg_key>\n<arg_value>", end="</arg_value>\n"
    ),
    tail="</tool_call>",
    separator="\n",
)
GLM47 = CallFormat(
    head=f"<tool_call>{NAME}",
    arguments=ArgumentFormat(key="<arg_key>", assign="</arg_key><arg_value>", end="</arg_value>"),
    tail="</tool_call>",
)
DEVSTRAL = CallFormat(head=f"[TOOL_CALLS]{NAME}[ARGS]", slips=(f"[TOOL_CALLS]{NAME}{{",))
MISTRAL_SMALL = CallFormat(
    head=f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", slips=(DEVSTRAL.head, *DEVSTRAL.slips)
)

# gpt-oss's template puts the recipient before the channel, and the model mostly after it.
_HARMONY_THOUGHT = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY = ReplyFormat(
    thought=_HARMONY_THOUGHT,
    thinks=True,
    text_start="<|channel|>final<|message|>",
    text_end=_HARMONY_THOUGHT.end,
    other_text_starts=(
        "<|channel|>commentary<|message|>",
        f"<|channel|>final <|constrain|>{ID}<|message|>",
    ),
    calls=CallFormat(
        lead=" ",
        head=f"to=functions.{NAME}<|channel|>commentary json<|message|>",
        other_heads=(f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",),
        slips=tuple(
            f"{header.format(channel, recipient)} {kind}<|message|>"
            for header, channel, recipient, kind in product(
                ("<|channel|>{0} to={1}", "to={1}<|channel|>{0}"),
                ("commentary", "analysis"),
                (f"functions.{NAME}", NAME),
                ("", ID, f"<|constrain|>{ID}"),
            )
        ),
        parallel=False,
    ),
)

CALL_FORMATS = {
    "hermes": HERMES,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "llama3_json": LLAMA3,
    "qwen3_coder": QWEN3_CODER,
    "glm45": GLM45,
    "glm47": GLM47,
    "devstral": DEVSTRAL,
    "mistral_small": MISTRAL_SMALL,
}
THOUGHTS = {
    "qwen3": Reasoning(),
    "deepseek_r1": Reasoning(),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
}

# In vLLM each of these reads several formats with one marker, so the template's own wins.
FAMILY_NAMES = ("mistral", "glm45")
# vLLM's other names for its parsers. Each means `auto`, since the template shows the format.
_BOTH_FLAGS = """
    cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41
    ernie45 gemma4 hunyuan_a13b hy_v3 inkling kimi_k2 kimi_k3 mimo minimax minimax_m2 minimax_m3
    olmo3 poolside_v1 seed_oss step3 step3p5
""".split()  # noqa: SIM905
_OTHER_CALL_NAMES = """
    apertus functiongemma gigachat3 granite4 granite-20b-fc internlm jamba lfm2 llama4_json
    llama4_pythonic longcat openai phi4_mini_json pythonic qwen3_xml xlam
""".split()  # noqa: SIM905
_OTHER_THOUGHT_NAMES = """
    glm45 glm47 granite holo2 minimax_m2_append_think nano_v3 nemotron_v3 openai_gptoss
""".split()  # noqa: SIM905


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    for flag, name, own, others in (
        ("--tool-call-parser", tool_call_parser, [*CALL_FORMATS], _OTHER_CALL_NAMES),
        ("--reasoning-parser", reasoning_parser, [*THOUGHTS, "none"], _OTHER_THOUGHT_NAMES),
    ):
        if name not in ("auto", *own, *others, *_BOTH_FLAGS):
            raise StartupError(
                f"{flag} must be auto or one of {', '.join(own)}, or another of vLLM's names, "
                f"not {name!r}. Without the flag, the format is found from the chat template."
            )


def describe(reply: ReplyFormat) -> str:
    """Says in a line how thoughts and calls are written, by name where the format has one."""
    if reply.calls == HARMONY.calls:
        return "thoughts and calls in harmony's channels"
    calls = reply.calls
    named = (n for n, known in CALL_FORMATS.items() if _outline(known) == _outline(calls))
    said = f"calls as {next(named, ''.join(_outline(calls).splitlines()))}"
    if reply.thought and reply.thinks:
        return f"thoughts as {reply.thought.start}...{reply.thought.end}, {said}"
    return said


def with_habits(calls: CallFormat) -> CallFormat:
    """Adds what models of this format are known to write, though no template shows it."""
    for known in CALL_FORMATS.values():
        if _outline(known) == _outline(calls):
            separator = calls.separator if calls.parallel else known.separator
            habits = {"other_heads": known.other_heads, "slips": known.slips}
            return replace(calls, separator=separator, **habits)  # type: ignore[arg-type]
    return calls


def _outline(calls: CallFormat) -> str:
    return calls.write([("f", '{"a": "b"}')])
