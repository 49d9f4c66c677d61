"""The limit on open files, which every connection counts against."""

import resource
from contextlib import suppress

_MACOS_OPEN_MAX = 10240


def raise_open_file_limit() -> None:
    """Raises it as far as the system lets us, from the usual 1024, or 256 on macOS."""
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS may call the hard limit infinite, and yet refuse a soft limit that high.
    for wanted in (most, max(limit, _MACOS_OPEN_MAX)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            return
