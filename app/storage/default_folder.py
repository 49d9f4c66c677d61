"""Chooses the data folder of a server that was given no --data-dir.

Stored data belongs to the name of a key, and every lone --api-key has the same name. So servers
share a default folder only if they have no keys, or a key in common. Empty files in a folder's
`owners/` record its keys and its latest port, by which it is found after all keys were replaced.
"""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, count
from pathlib import Path


def default_root() -> Path:
    base = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(base), "headrace")  # noqa: PTH111 (pathlib's raises with no home)


def default_folder(key_digests: Collection[str], port: int) -> Path:
    root = default_root()
    if not key_digests:
        return root / "data"
    keys = sorted(hashlib.sha256(digest.encode()).hexdigest()[:32] for digest in key_digests)
    marks = [*(f"key-{key}" for key in keys), f"port-{port}"]
    name = f"keys-{keys[0][:8]}"
    folder = root / name
    with suppress(OSError):  # the stores report a folder that cannot be used
        known = sorted((mark.name, mark.parents[1]) for mark in root.glob("keys-*/owners/*"))
        by_key = [owner for mark, owner in known if mark in marks[:-1]]
        by_port = [owner for mark, owner in known if mark == marks[-1]]
        taken = {owner for _, owner in known}
        names = chain([name], (f"{name}-{number}" for number in count(2)))
        unused = next(root / each for each in names if root / each not in taken)
        folder = next(chain((f for f in by_port if f in by_key), by_key, by_port), unused)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "owners").mkdir(exist_ok=True)
        for mark in marks:
            (folder / "owners" / mark).touch()
        for mark, owner in known:
            moved = mark.startswith("port-") and (owner == folder) != (mark == marks[-1])
            # Or the replaced keys and the new would share it, from any two ports.
            replaced = mark.startswith("key-") and owner == folder and not by_key
            if moved or replaced:
                (owner / "owners" / mark).unlink(missing_ok=True)
    return folder
