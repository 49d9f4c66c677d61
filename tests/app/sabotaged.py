"""`headrace`, with a fault that is on while a file of its name is in the working directory."""

import time
from functools import partial
from pathlib import Path

from headrace.app.cli import main
from headrace.app.process import launch
from headrace.engine.backends.select import select_backend
from headrace.engine.models.loader import load_model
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


def load_sabotaged(options):
    """Runs in the engine's process."""
    sabotage(Runner, "advance", lambda: hang_while("stuck-step"))
    sabotage(Scheduler, "plan", lambda: hang_while("blocked-loop"))
    sabotage(Scheduler, "plan", kill_loop)
    return load_model(options, select_backend(options))


if __name__ == "__main__":
    from tests.app import sabotaged  # by the name that the engine's process can import

    launch.launch = partial(launch.launch, load_model=sabotaged.load_sabotaged)
    main()
