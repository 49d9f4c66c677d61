"""The `headrace` command's first instructions, which must be quick to reach."""

import signal
import sys


def main() -> None:
    """A Ctrl-C during the imports ends the process without a traceback."""
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from headrace.app import cli

    try:
        if sys.argv[1:2] != ["serve"]:  # which imports more, and then sets its own handler
            signal.signal(signal.SIGINT, usual)
        cli.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
