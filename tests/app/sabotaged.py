"""`headrace`, with a fault that is on while a file of its name is in the working directory."""

import time
from pathlib import Path

from headrace.app.cli import main
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.worker.runner import Runner


def sabotage(owner, name, fault):
    original = getattr(owner, name)

    def method(*arguments):
        fault()
        return original(*arguments)

    setattr(owner, name, method)


def hang_while(name):
    while Path(name).exists():
        time.sleep(0.01)


def kill_loop():
    if Path("dead-loop").exists():
        raise ZeroDivisionError


if __name__ == "__main__":
    sabotage(Runner, "advance", lambda: hang_while("stuck-step"))
    sabotage(Scheduler, "plan", lambda: hang_while("blocked-loop"))
    sabotage(Scheduler, "plan", kill_loop)
    main()
