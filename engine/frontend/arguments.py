"""Reads the Python API's arguments, which may be generators, tuples or NumPy arrays."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.offline import blaming
from headrace.engine.inputs import Prompt
from headrace.engine.params import SamplingParams


def read_items(items: Any, name: str, param: str) -> list[Any]:
    """A lone string counts as a list of one."""
    if isinstance(items, str):
        return [items]
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise InvalidRequestError(f"{name} must be a list, not {type(items).__name__}", param)
    if not (listed := list(items)):
        raise InvalidRequestError(f"there must be at least one of {name}", param)
    return listed


def check_text(text: Any, param: str) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{param} takes text, not {type(text).__name__}", param)
    return text


def read_prompts(prompts: Any, name: str) -> list[str | Prompt]:
    read = []
    for index, prompt in enumerate(read_items(prompts, name, "prompt")):
        with blaming(name, index):
            read.append(read_prompt(prompt))
    return read


def read_prompt(prompt: Any) -> str | Prompt:
    if isinstance(prompt, str | Prompt):
        return prompt
    try:
        if not isinstance(prompt, bytes | Mapping):
            return Prompt([operator.index(token_id) for token_id in prompt])
    except TypeError:
        pass
    message = "a prompt must be a string or a list of token ids, as in ['Hello', [1, 2]]"
    raise InvalidRequestError(message, "prompt")


def read_params(params: Any, count: int) -> list[SamplingParams]:
    """For each of `count` prompts."""
    listed = list(params) if isinstance(params, Iterable) else [params] * count
    if not all(isinstance(each, SamplingParams) for each in listed):
        message = "params must be a SamplingParams, or a list with one for each prompt"
        raise InvalidRequestError(message, "params")
    if len(listed) != count:
        raise InvalidRequestError(f"there are {len(listed)} params for {count} prompts", "params")
    return listed
