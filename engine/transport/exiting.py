"""Ending a process at once, whatever its other threads are doing."""

import os
from pathlib import Path
from typing import NoReturn

import psutil


def exit_now(status: int) -> NoReturn:
    """Exits without clean-up, after deleting the partial downloads that the hub never resumes."""
    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)
    finally:
        os._exit(status)
