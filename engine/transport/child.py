"""The engine's own process. `ProcessClient` runs this module, with a socket's number."""

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from headrace.engine.transport.exiting import exit_now


def main() -> None:
    # Ctrl-C reaches the whole process group, and the parent needs this process while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # blocked by the parent until now
    signal.signal(signal.SIGTERM, lambda number, _: exit_now(128 + number))  # while loading
    threading.Thread(target=_follow_parent, name="headrace-parent", daemon=True).start()
    gc.disable()  # importing makes millions of objects, and next to no garbage
    from headrace.engine.transport import channel

    peer = socket.socket(fileno=int(sys.argv[1]))
    peer.set_inheritable(False)  # or a grandchild would keep it open after this process died
    launch = channel.receive(peer)
    if launch.prepare:
        launch.prepare()
    from headrace.engine.transport.server import serve  # torch, once logging is set up

    serve(peer, launch)


def _follow_parent() -> None:
    """Ends this process when its parent has gone, so that no orphan is left holding a GPU."""
    os.read(sys.stdin.fileno(), 1)
    exit_now(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has left
        main()
