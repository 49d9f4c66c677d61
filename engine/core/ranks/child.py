"""The process of a rank other than 0. `RankProcesses` runs this, with its own id and sockets."""

import ctypes
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The kernel ends this process with its parent, even while it is stopped or stuck in a driver.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, *sockets = map(int, sys.argv[1:])
    if os.getppid() != parent:
        return
    # A service manager signals every process, and rank 0 needs this one while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for number in sockets:
        os.set_inheritable(number, False)  # their closing tells rank 0 of this rank's end
    gc.disable()  # importing makes millions of objects, and next to no garbage
    from headrace.engine.core.ranks.follower import follow

    gc.freeze()
    gc.enable()
    follow(*map(Connection, sockets))
    os._exit(1)  # an ordinary exit might wait for a collective


if __name__ == "__main__":
    main()
