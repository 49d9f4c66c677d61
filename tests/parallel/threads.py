"""Ranks as threads of this process, which start at once. Their collectives are still gloo's."""

import os
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from headrace.engine.core.ranks import follower, leader
from headrace.engine.core.ranks.processes import RankProcesses

_NAME = "rank"


class RankThreads(RankProcesses):
    def _start_child(self, sockets):
        return _Child(sockets)


class _Child:
    pid = os.getpid()

    def __init__(self, sockets):
        self._sockets = [each.dup() for each in sockets]
        ends = [Connection(each.dup().detach()) for each in sockets]
        threading.Thread(target=follower.follow, args=ends, name=_NAME, daemon=True).start()

    def kill(self):
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def wait(self, timeout=None):
        return 0


def join_ranks():
    """A thread cannot be killed, so it finishes its step after its engine has closed."""
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(60)
            assert not thread.is_alive()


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
