"""The HTTP port."""

import ipaddress
import os
import socket
from contextlib import suppress

from headrace.app.settings import Settings
from headrace.engine.errors import StartupError

BACKLOG = 4096


def bind(settings: Settings) -> socket.socket:
    """Take the port. Connections wait in its backlog until the model has loaded."""
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        number = getattr(error, "errno", None) or 0  # negative for a name that is not found
        cause = os.strerror(number) if number > 0 else "it is not an address of this machine"
        raise StartupError(f"cannot listen on {host}:{port}: {cause}") from error


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
