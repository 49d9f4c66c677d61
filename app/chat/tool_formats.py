"""How families of models write tool calls, as data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ArgumentTags:
    """An argument is written as: key, its name, value, its text, end. Strings have no quotes."""

    key: str
    value: str
    end: str

    def write(self, name: str, value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"{self.key}{name}{self.value}{text}{self.end}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are laid out as: marker, opening, call, (separator, call)..., closing.

    A call is its head, its arguments and `tail`: one JSON object, unless there is `around_name`.
    """

    marker: str
    opening: str = ""
    separator: str
    closing: str = ""
    arguments_key: str = "arguments"
    around_name: tuple[str, str] | None = None
    tags: ArgumentTags | None = None  # None: the arguments are a JSON object
    tail: str = "}"
    bare: bool = False  # a reply may be a call with no marker, and then it is one call only
    id_length: int | None = None  # the template wants ids of so many letters and digits

    @property
    def markup(self) -> str:
        """All its fixed text, in which to look for special tokens."""
        tags = (self.tags.key, self.tags.value, self.tags.end) if self.tags else ()
        return " ".join([self.marker, self.closing, *(self.around_name or ()), *tags, self.tail])

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        if self.around_name:
            return name.join(self.around_name)
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From names and JSON arguments."""
        written = self.separator.join(
            f"{self.head(name)}{self._arguments(arguments)}{self.tail}" for name, arguments in calls
        )
        return f"{'' if self.bare else self.marker}{self.opening}{written}{self.closing}"

    def _arguments(self, text: str) -> str:
        if self.tags and isinstance(values := json.loads(text), dict):
            return "".join(self.tags.write(name, value) for name, value in values.items())
        return text


HERMES = ToolFormat(
    marker="<tool_call>",
    opening="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
MISTRAL = ToolFormat(marker="[TOOL_CALLS]", opening="[", separator=", ", closing="]", id_length=9)
LLAMA3 = ToolFormat(marker="<|python_tag|>", separator="; ", arguments_key="parameters", bare=True)
QWEN3_CODER = replace(
    HERMES,
    around_name=("<function=", ">\n"),
    tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
    tail="</function>",
)
GLM45 = ToolFormat(
    marker="<tool_call>",
    separator="</tool_call>\n<tool_call>",
    closing="</tool_call>",
    around_name=("", "\n"),
    tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    tail="",
)
GLM47 = replace(
    GLM45,
    separator="</tool_call><tool_call>",
    around_name=("", ""),
    tags=ArgumentTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)
DEVSTRAL = ToolFormat(
    marker="[TOOL_CALLS]",
    separator="[TOOL_CALLS]",
    around_name=("", "[ARGS]"),
    tail="",
    id_length=9,
)

# By the names that --tool-call-parser takes, in the order in which they are tried on a template.
TOOL_FORMATS = {
    "hermes": HERMES,
    "mistral": MISTRAL,
    "llama3_json": LLAMA3,
    "qwen3_coder": QWEN3_CODER,
    "glm45": GLM45,
    "glm47": GLM47,
    "devstral": DEVSTRAL,
}
