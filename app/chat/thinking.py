"""Turns what a request asks of the model's thought into the variables that its template reads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.app.chat.conversation import Thinking
from headrace.app.chat.samples import QUESTION, Sampler

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_EFFORT = "reasoning_effort"
_EFFORT_NAME = re.compile(r"\b(?:reasoning|thinking)_(?:effort|level)\b")
_NONSENSE = "zqeffort"
# Variables by which templates turn thinking on and off, with their two values.
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("enable_reasoning", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
)


@dataclass(frozen=True)
class ThinkingControls:
    """What one template can be told about thinking."""

    switches: tuple[tuple[str, Any, Any], ...] = ()
    effort_name: str = _EFFORT
    efforts: tuple[str, ...] = EFFORTS[1:]  # those that it takes, from the least

    @property
    def switchable(self) -> bool:
        return bool(self.switches) or "none" in self.efforts

    def switched(self, *, on: bool) -> dict[str, Any]:
        own = {name: yes if on else no for name, yes, no in self.switches}
        return {"enable_thinking": on} | own

    def resolve(
        self,
        asked: Thinking,
        kwargs: Mapping[str, Any],
        default_kwargs: Mapping[str, Any],
        default_budget: int,
    ) -> tuple[Thinking, dict[str, Any]]:
        """Returns what holds for a request, and all the variables for its template.

        Its `chat_template_kwargs` come first, then its own fields, then the server's defaults.
        """
        layers = [self._read(kwargs), asked, self._read(default_kwargs)]
        if default_budget == 0 and asked.budget is None:
            layers.insert(2, Thinking(enabled=False))
        enabled = next((layer.enabled for layer in layers if layer.enabled is not None), None)
        effort = next((layer.effort for layer in layers if layer.effort), None)
        budget = (default_budget or -1) if asked.budget is None else asked.budget
        limit = budget if budget > 0 or (budget == 0 and enabled) else None

        variables = self._others(default_kwargs)
        if enabled is not None:
            variables |= self.switched(on=enabled)
        if level := self._level(enabled, None if effort == "none" else effort):
            variables[self.effort_name] = level
        return Thinking(enabled, effort, limit, asked.hidden), variables | self._others(kwargs)

    def _read(self, kwargs: Mapping[str, Any]) -> Thinking:
        """Clients send one template's variables to every model, so each stands for the rest."""
        if not kwargs:
            return Thinking()
        given = (
            kwargs[name] == yes
            for name, yes, no in (*self.switches, *_SWITCHES[:2])
            if name in kwargs and kwargs[name] in (yes, no)
        )
        effort = kwargs.get(self.effort_name, kwargs.get(_EFFORT))
        effort = effort if effort in EFFORTS else None
        return Thinking(next(given, False if effort == "none" else None), effort)

    def _others(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns them without an effort that `_level` translates."""
        names = (self.effort_name, _EFFORT)
        return {k: v for k, v in kwargs.items() if not (k in names and v in EFFORTS)}

    def _level(self, enabled: bool | None, effort: str | None) -> str | None:
        """Returns the nearest effort that the template takes, and of two the greater."""
        if enabled is False and (not self.switches or "none" in self.efforts):
            effort = "none"
        levels = [level for level in self.efforts if level != "none" or effort == "none"]
        if effort not in EFFORTS or not levels:
            return None
        rank = EFFORTS.index
        return min(reversed(levels), key=lambda level: abs(rank(level) - rank(effort)))


def find_controls(sampler: Sampler, source: str) -> ThinkingControls:
    """Tries each variable that the template names, and keeps those that change its prompt."""

    def prompt(**kwargs: Any) -> str:
        return sampler.render(QUESTION, prompt=True, **kwargs)

    switches: list[tuple[str, Any, Any]] = []
    for name, yes, no in _SWITCHES:
        if re.search(rf"\b{name}\b", source) and all(name != found[0] for found in switches):
            on, off = prompt(**{name: yes}), prompt(**{name: no})
            switches += [(name, yes, no)] if on and off and on != off else []
    controls = ThinkingControls(tuple(switches))
    if not (named := _EFFORT_NAME.search(source)):
        return controls
    name, on_kwargs = _EFFORT if _EFFORT in source else named[0], controls.switched(on=True)
    prompts = {effort: prompt(**on_kwargs, **{name: effort}) for effort in (*EFFORTS, _NONSENSE)}
    unknown = prompts.pop(_NONSENSE)
    if _NONSENSE in unknown.lower():  # it prints any word, but models are trained on these
        return ThinkingControls(controls.switches, name, ("low", "medium", "high"))
    taken = {effort for effort, text in prompts.items() if text and text != unknown}
    if unknown:  # what it does not know gets its default, which is an effort too
        rest = [e for e in ("medium", "high", "max", "xhigh", "low") if e not in taken]
        taken |= {e for e in rest if re.search(f"""["']{e}["']""", source)} or set(rest[:1])
    return ThinkingControls(controls.switches, name, tuple(e for e in EFFORTS if e in taken))
