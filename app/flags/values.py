"""Values as vLLM spells them: sizes with a suffix, and JSON objects."""

import json
import re
from decimal import Decimal
from typing import Any

from headrace.engine.errors import StartupError

_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)([kmgt])")
_BINARY = re.compile(r"(\d+)([KMGT])")


def read_size(text: str) -> int:
    """32k is 32,000 and 32K is 32,768. Raises `ValueError`."""
    if match := _DECIMAL.fullmatch(text.strip()):
        return int(Decimal(match[1]) * 1000 ** (1 + "kmgt".index(match[2])))
    if match := _BINARY.fullmatch(text.strip()):
        return int(match[1]) << 10 * (1 + "KMGT".index(match[2]))
    return int(text)


def read_object(text: str, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{flag} must be a JSON object, in quotes: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{flag} must be a JSON object, not {text}")
    return value
