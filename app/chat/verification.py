"""Checks that a template leaves nothing out, and chooses the next adaptation when it does.

Templates trim, escape and cut real text, and one message may repeat another. So the check renders
a skeleton: the same conversation, with a serial number in place of each text.
"""

import hashlib
import re
from dataclasses import replace
from typing import Any, Literal

from headrace.app.chat.rendering import Entry, TemplateTraits

Loss = Literal["system", "definition", "turn"]

_SERIAL = re.compile(r"86420(\d{7})97531")  # digits survive every filter
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}

# In the order in which they are tried, each with the loss that it is known to mend.
_ADAPTATIONS: list[tuple[str, object, Loss | None]] = [
    ("one_system", True, "system"),
    ("alternates", True, None),
    ("answers_results", True, None),
    ("one_call", True, "turn"),
    ("renders_calls", False, "turn"),
    ("renders_results", False, "turn"),
    ("renders_system", False, "system"),
    ("renders_tools", False, "definition"),
    ("one_message", True, None),
]


class Skeleton:
    def __init__(self, entries: list[Entry], definitions: list[dict[str, Any]]) -> None:
        self._kinds: list[Loss] = []  # by serial number
        self.entries = [self._entry(entry) for entry in entries]
        self.definitions = [self._definition() for _ in definitions]

    def digest(self, *context: object) -> bytes:
        return hashlib.blake2b(ascii((self.entries, self.definitions, context)).encode()).digest()

    def losses(self, rendered: str) -> set[Loss]:
        found = set(map(int, _SERIAL.findall(rendered)))
        return {kind for serial, kind in enumerate(self._kinds) if serial not in found}

    def _serial(self, kind: Loss) -> str:
        self._kinds.append(kind)
        return f"86420{len(self._kinds) - 1:07}97531"

    def _entry(self, entry: Entry) -> Entry:
        kind: Loss = "system" if entry["role"] == "system" else "turn"
        content = [
            part | {"text": part["text"].strip() and self._serial(kind)} if "text" in part else part
            for part in entry["content"]
        ]
        blank = entry | {"content": content}
        if "reasoning_content" in entry:  # templates drop earlier thoughts on purpose
            blank["reasoning_content"] = "a"
        if "tool_calls" in entry:
            blank["tool_calls"] = [self._call(call) for call in entry["tool_calls"]]
        return blank

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        serial, function = self._serial("turn"), call["function"]
        arguments = {"a": serial} if isinstance(function["arguments"], dict) else serial
        return call | {"function": function | {"arguments": arguments}}

    def _definition(self) -> dict[str, Any]:
        name = f"f{self._serial('definition')}"
        function = {"name": name, "description": "a", "parameters": _PARAMETERS}
        return {"type": "function", "function": function}


def adapt_further(traits: TemplateTraits, losses: set[Loss]) -> TemplateTraits | None:
    """One step on from traits with which a template lost these, or raised. None: there is none."""
    left = [step for step in _ADAPTATIONS if getattr(traits, step[0]) != step[1]]
    if not left:
        return None
    name, value, _ = next((step for step in left if step[2] in losses), left[0])
    change: dict[str, Any] = {name: value}
    return replace(traits, **change)
