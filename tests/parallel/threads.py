"""Ranks as threads of this process, which start at once. Their collectives are still gloo's."""

import os
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from headrace.engine.core.ranks import follower, leader
from headrace.engine.core.ranks.processes import RankProcesses


class RankThreads(RankProcesses):
    def _start_child(self, sockets):
        return _Child(sockets)


class _Child:
    pid = os.getpid()

    def __init__(self, sockets):
        self._sockets = [each.dup() for each in sockets]
        ends = [Connection(each.dup().detach()) for each in sockets]
        threading.Thread(target=follower.follow, args=ends, daemon=True).start()

    def kill(self):
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def wait(self, timeout=None):
        return 0


def use_threads(monkeypatch):
    """Returns a list that gets the runner of each rank but the first."""
    runners, start = [], follower.start_runtime

    def recorded(*arguments):
        runtime = start(*arguments)
        runners.append(runtime.runner)
        return runtime

    monkeypatch.setattr(leader, "RankProcesses", RankThreads)
    monkeypatch.setattr(follower, "start_runtime", recorded)
    return runners
