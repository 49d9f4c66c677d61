"""Ending a process at once, whatever its other threads are doing."""

import os
from pathlib import Path
from typing import NoReturn

import psutil


def exit_now(status: int) -> NoReturn:
    """The hub client never resumes a partial file, so those that this process has open go too."""
    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)
    finally:
        os._exit(status)
