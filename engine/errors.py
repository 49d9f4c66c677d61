"""Every error that the engine raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class HeadraceError(Exception):
    """Base of the tree. The message is written for the user."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles without calling `__init__`, whose arguments differ from class to class."""
        return type(self).__new__, (type(self), *self.args), self.__dict__


class StartupError(HeadraceError):
    """The model, device or options cannot be served."""


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Says which of a server's several models a `StartupError` is about."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"models: {model}: {error}") from error


class InvalidRequestError(HeadraceError, ValueError):
    """The request can never be served as it stands."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The request needs more tokens than `limit`. `need` finishes the message."""

    def __init__(self, limit: int, need: str, param: str) -> None:
        super().__init__(f"This model's maximum context length is {limit} tokens, {need}.", param)
        self.limit = limit


class AdapterError(InvalidRequestError):
    """A LoRA adapter's files or name cannot be used."""


class AdapterNotFoundError(InvalidRequestError):
    """No LoRA adapter is loaded under the name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"No adapter named {name!r} is loaded.", "model")


class OverloadedError(HeadraceError):
    """The request cannot be served in time. `reason` is a short label, fit for a metric."""

    def __init__(self, message: str, reason: str, retry_after: float) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


class GenerationError(HeadraceError):
    """An accepted request failed while it ran."""


class AbortedError(GenerationError):
    """The request was aborted before it finished."""


class SessionError(HeadraceError):
    """Base of the errors that only sessions raise."""


class SessionNotFoundError(SessionError):
    """The session is unknown, has expired or belongs to another tenant."""


class SessionBusyError(SessionError):
    """Another call is using the session."""


class SessionLimitError(SessionError):
    """There is no room for another session."""
