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
    check_exposure(settings)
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


def check_exposure(settings: Settings) -> None:
    """Refuses to serve other machines without a key. gRPC listens on the same address."""
    has_keys = settings.api_key is not None or settings.keys is not None
    if not (is_loopback(settings.host) or has_keys or settings.allow_no_key):
        raise StartupError(
            f"anyone who can reach {settings.host or '0.0.0.0'} could use this server: "
            "give --api-key (or HEADRACE_API_KEY) or --keys, or else --allow-no-key"
        )


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
