"""What a prefill worker hands a decode worker, through a router that neither of them trusts."""

import hmac
import json
import time
from dataclasses import asdict, dataclass

_VERSION = 1
_CLOCK_SKEW = 60.0  # seconds; the prefill worker ends a ticket on time, by its own clock
_LONGEST_TEXT = 4096


class TicketError(Exception):
    """Says why a ticket cannot be used, and quotes none of it."""


@dataclass(frozen=True)
class Ticket:
    host: str
    port: int
    id: str  # random, and the prefill worker's name for the offer
    fingerprint: str
    blocks: int  # the length of the prefix on offer
    expires_at: float  # by the wall clock

    def sign(self, secret: str) -> str:
        """Returns the ticket as JSON. Its fields are signed as text, to be checked unparsed."""
        fields = json.dumps(asdict(self))
        signature = keyed_hash(secret, "ticket", fields).hex()
        return json.dumps({"version": _VERSION, "ticket": fields, "signature": signature})

    @classmethod
    def verify(cls, text: str, secret: str) -> "Ticket":
        try:
            envelope = json.loads(text[:_LONGEST_TEXT])
            fields, signature = envelope["ticket"], bytes.fromhex(envelope["signature"])
            expected, version = keyed_hash(secret, "ticket", fields), envelope["version"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise TicketError("it is not a prefill worker's ticket") from None
        if version != _VERSION:
            raise TicketError("it is from another release")
        if not hmac.compare_digest(signature, expected):
            raise TicketError("its signature is wrong; do both workers have the same secret?")
        ticket = cls(**json.loads(fields))
        if time.time() > ticket.expires_at + _CLOCK_SKEW:
            raise TicketError("it has expired")
        return ticket


def keyed_hash(secret: str, purpose: str, text: str) -> bytes:
    """Returns an HMAC of `text`. One that is made for one `purpose` is of no use for another."""
    key = secret.encode(errors="surrogateescape")  # a variable may hold any bytes
    return hmac.digest(key, ":".join((purpose, text)).encode(), "sha256")
