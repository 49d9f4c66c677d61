"""The one interface between a grammar and the decoding loop."""

from typing import Protocol

from headrace.engine.backends.sampling import Mask


class Constraint(Protocol):
    """One sequence's place in a grammar. A method that raises fails that request alone."""

    passed_over: tuple[str, ...] = ()  # keywords of its schemas that it does not enforce

    @property
    def finished(self) -> bool:
        """Nothing but the end may follow."""

    def mask(self) -> Mask:
        """The tokens allowed next, EOS among them if it may end."""

    def advance(self, token_id: int) -> None: ...

    def fork(self) -> "Constraint": ...
