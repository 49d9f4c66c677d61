"""The content of a `compaction` item. Clients keep these, so it is a stored format."""

import base64

from headrace.app.chat.conversation import Message
from headrace.engine.errors import InvalidRequestError

_VERSION_1 = "headrace-1:"  # and then the summary's UTF-8, in base64
_INTRODUCTION = "The conversation so far was too long to keep. This is a summary of it:\n\n"


def encode_summary(text: str) -> str:
    return _VERSION_1 + base64.b64encode(text.encode()).decode()


def summary_message(content: str) -> Message:
    """Returns what the model reads in place of the turns that a compaction item stands for."""
    try:
        if content.startswith(_VERSION_1):
            text = base64.b64decode(content.removeprefix(_VERSION_1), validate=True).decode()
            return Message("user", [_INTRODUCTION + text])
    except ValueError:
        pass
    reason = "it is not as this server's /v1/responses/compact made it"
    raise InvalidRequestError(f"this compaction item is not supported: {reason}", "input")


def is_summary(message: Message) -> bool:
    return message.text.startswith(_INTRODUCTION)
