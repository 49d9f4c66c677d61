"""Where the disk tier keeps each tenant's blocks. The gateway imports this, so no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

FOLDER = "blocks-v1"
_NAME = re.compile(r"[0-9a-f]{32}/[0-9a-f]{32}-[0-9a-f]{32}-\d+")  # other files are left alone


@cache
def tenant_folder(tenant: str) -> str:
    return blake2b(tenant.encode(), digest_size=16).hexdigest()


def list_blocks(root: Path, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files in one tenant's folder, by their paths from `root`."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(root / folder) as entries:
        for entry in entries:
            if _NAME.fullmatch(name := f"{folder}/{entry.name}"):
                with suppress(FileNotFoundError):
                    yield name, entry.stat(follow_symlinks=False)


def delete_blocks(root: Path, tenant: str) -> None:
    for name, _ in list(list_blocks(root, tenant_folder(tenant))):
        (root / name).unlink(missing_ok=True)
