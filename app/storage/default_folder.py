"""Chooses the data folder of a server that was given no --data-dir.

Stored data belongs to the name of a key, and every lone --api-key has the same name. So servers
share a default folder only if they have no keys, or a key in common. Empty files in a folder's
`owners/` record its keys and its latest port, by which it is found after all keys were replaced.
"""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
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
    folder = root / f"keys-{keys[0][:8]}"
    with suppress(OSError):  # the stores report a folder that cannot be used
        known = {(mark.name, mark.parents[1]) for mark in root.glob("keys-*/owners/*")}
        if matches := sorted(pair for pair in known if pair[0] in marks):  # keys sort first
            folder = _best(matches, marks[-1])
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "owners").mkdir(exist_ok=True)
        for name, owner in known:
            if name.startswith("port-") and (owner == folder) != (name == marks[-1]):
                (owner / "owners" / name).unlink(missing_ok=True)
        for mark in marks:
            (folder / "owners" / mark).touch()
    return folder


def _best(matches: list[tuple[str, Path]], port_mark: str) -> Path:
    """Picks a folder with a key in common, and among several the one last served on this port."""
    by_key = [folder for name, folder in matches if name != port_mark]
    by_port = [folder for name, folder in matches if name == port_mark]
    return next((folder for folder in by_port if folder in by_key), (by_key or by_port)[0])
