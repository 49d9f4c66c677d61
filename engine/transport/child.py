"""The engine's own process. `ProcessClient` runs this module, with a socket's number."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from headrace.engine.transport.exiting import exit_now

if TYPE_CHECKING:
    from headrace.engine.scheduling.turns import Seat


@contextmanager
def ctrl_c_blocked() -> Iterator[None]:
    """For the parent. A child inherits the mask, so no Ctrl-C reaches it while it starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def follow_parent(wait_for_parent: Callable[[], object]) -> None:
    """Ends this process when its parent has gone, so that no orphan is left holding a GPU."""

    def follow() -> None:
        wait_for_parent()
        exit_now(0)

    # Ctrl-C reaches the whole process group, and the parent needs this process while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # blocked by the parent until now
    signal.signal(signal.SIGTERM, lambda number, _: exit_now(128 + number))  # while loading
    threading.Thread(target=follow, name="headrace-parent", daemon=True).start()


def run_engine(peer: socket.socket, seat: "Seat | None" = None) -> None:
    gc.disable()  # importing makes millions of objects, and next to no garbage
    from headrace.engine.transport import channel

    peer.set_inheritable(False)  # or a grandchild would keep it open after this process died
    with suppress(EOFError, ConnectionError):  # the parent has left
        launch = channel.receive(peer)
        if launch.prepare:
            launch.prepare()
        from headrace.engine.transport.server import serve  # torch, once logging is set up

        serve(peer, launch, seat)


if __name__ == "__main__":
    follow_parent(lambda: os.read(sys.stdin.fileno(), 1))
    run_engine(socket.socket(fileno=int(sys.argv[1])))
