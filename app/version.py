"""The installed version."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("headrace")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "0+unknown"
