"""A flag as data: its spelling, how many words it takes, and the settings that they mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from headrace.engine.errors import StartupError

Values = dict[str, Any]  # by the name of a setting


class MisuseError(StartupError):
    """A flag does not exist, or has too few or too many values."""


class BadValueError(StartupError):
    """A value is of the wrong type, so the user is shown the usage."""


class Note(NamedTuple):
    """Says why a flag is accepted and has no effect."""

    text: str


class Takes(Enum):
    """The least and the most words that follow a flag."""

    NOTHING = (0, 0)
    ONE = (1, 1)
    SEVERAL = (1, math.inf)
    ANY = (0, math.inf)


@dataclass(frozen=True)
class Flag:
    name: str
    read: Callable[[list[str]], Values | Note]
    takes: Takes = Takes.ONE
    adds_up: bool = False  # when it is repeated, `read` gets all its words, and not the last only
    is_value: Callable[[str], bool] | None = None  # tells its further words from the model
    section: str = ""  # of --help, which leaves out a flag that has none
    usage: str = ""
    help: str = ""
