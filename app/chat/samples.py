"""Renders made-up conversations, since only running a template tells what it does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.app.chat.conversation import Tool
from headrace.app.chat.rendering import Entry, TemplateTraits, as_definition, settle

# Words that no template holds and no filter changes, to be found again in what is rendered.
ASKED, ORDERED, THOUGHT, SAID, RETURNED = (
    f"Zq{word}" for word in ("ask", "ord", "hm", "say", "out")
)
PURPOSE = "Zqwhy"

_TEXT = {"type": "string", "description": "a"}
_PROPERTIES = {
    **dict.fromkeys(("zqa", "zqc", "zqd"), _TEXT),
    "zqb": {"type": "integer", "description": "a"},
    "zqe": {"type": "boolean", "description": "a"},
    "zqh": {"type": "object", "description": "a", "properties": {"zqg": _TEXT}},
}
TOOLS = [
    Tool(name, PURPOSE, {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in ("zqfirst", "zqsecond")
]
IDS = ("ZqidAAAAA", "ZqidBBBBB")


def say(role: str, text: str = "", **fields: Any) -> Entry:
    return {"role": role, "content": [{"type": "text", "text": text}] if text else [], **fields}


def call(number: int, arguments: Mapping[str, Any], call_id: str = "") -> dict[str, Any]:
    function = {"name": TOOLS[number].name, "arguments": arguments}
    return {"id": call_id or IDS[number], "type": "function", "function": function}


QUESTION = say("user", ASKED)
CALL = call(0, {"zqa": "Zqin"})
RESULT = say("tool", RETURNED, tool_call_id=IDS[0])


@dataclass(frozen=True)
class Sampler:
    """Renders entries as they stand, by what is known of the template so far."""

    apply: Callable[..., str]
    traits: TemplateTraits
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def render(
        self, *entries: Entry, tools: bool | list[Tool] = False, prompt: bool = False, **kwargs: Any
    ) -> str:
        """Returns nothing if the template raises an error. `prompt` asks for a reply."""
        offered = (TOOLS if tools is True else tools) or []
        try:
            return self.apply(
                [settle(entry, self.traits) for entry in entries],
                tools=[as_definition(tool) for tool in offered] or None,
                add_generation_prompt=prompt,
                **{**self.kwargs, **kwargs},
            )
        except Exception:  # refusing is one way of not rendering
            return ""

    def reply(self, *entries: Entry, tools: bool = False, prompt: bool = False) -> str:
        """Returns what follows the question, in a conversation that goes on with these."""
        return self.render(QUESTION, *entries, tools=tools, prompt=prompt).partition(ASKED)[2]
