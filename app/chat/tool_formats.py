"""How families of models write tool calls, as data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are JSON objects, laid out as: marker, opening, call, (separator, call)..., closing."""

    marker: str
    opening: str = ""
    separator: str
    closing: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # a reply may be a call with no marker, and then it is one call only
    id_length: int | None = None  # the template wants ids of so many letters and digits

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From names and JSON arguments."""
        written = self.separator.join(
            f"{self.head(name)}{arguments}}}" for name, arguments in calls
        )
        return f"{'' if self.bare else self.marker}{self.opening}{written}{self.closing}"


HERMES = ToolFormat(
    marker="<tool_call>",
    opening="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
MISTRAL = ToolFormat(marker="[TOOL_CALLS]", opening="[", separator=", ", closing="]", id_length=9)
LLAMA3 = ToolFormat(marker="<|python_tag|>", separator="; ", arguments_key="parameters", bare=True)

# By the names that --tool-call-parser takes, in the order in which they are tried on a template.
TOOL_FORMATS = {"hermes": HERMES, "mistral": MISTRAL, "llama3_json": LLAMA3}
