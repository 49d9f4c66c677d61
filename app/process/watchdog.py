"""Ends the process when the engine or the event loop is stuck or dead, so that it is restarted."""

import asyncio
import logging
import os
import threading
import time
from contextlib import suppress

from headrace.app.gateway.gateway import Gateway

logger = logging.getLogger("headrace")

_POLL = 0.25  # seconds
_RED_SECONDS = 3.0  # in which clients get their errors, and /health can be seen red


class Watchdog(threading.Thread):
    def __init__(self, gateway: Gateway, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(name="headrace-watchdog", daemon=True)
        self._gateway = gateway
        self._loop = loop
        self._silence = 0.0  # counted in polls, so that a paused process is not taken for stuck

    def run(self) -> None:
        while (fault := self._fault()) is None:
            with suppress(RuntimeError):  # the loop has closed, and the process is about to end
                self._loop.call_soon_threadsafe(self._beat)
            time.sleep(_POLL)
            self._silence += _POLL
        logger.critical("exiting: %s", fault)
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._gateway.close)
        time.sleep(_RED_SECONDS)
        self._gateway.models.kill()
        os._exit(1)  # an ordinary exit would wait for the stuck thread

    def _beat(self) -> None:
        self._silence = 0.0

    def _fault(self) -> str | None:
        timeout = self._gateway.settings.step_timeout
        if self._silence > timeout + _RED_SECONDS:
            return f"the event loop has been blocked for more than {timeout:g} s"
        fault = self._gateway.fault()
        return None if self._gateway.closed else fault
