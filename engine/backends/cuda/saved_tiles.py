"""The file in which `headrace tune` leaves its choices for later starts."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton

from headrace.engine.backends.cuda.tiles import ROWS, AttentionTile, AttentionTiles, Ladder, Tile

_VERSION = 1


@dataclass
class SavedTiles:
    """By the name of a shape. Start-up checks each as it does the shipped ones."""

    matmuls: dict[str, Ladder] = field(default_factory=dict)
    attention: dict[str, AttentionTiles] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "SavedTiles":
        """Empty if there is no file. Raises `ValueError` if it cannot be used."""
        try:
            return cls._parse(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read ({type(error).__name__}: {error})") from error

    @classmethod
    def _parse(cls, stored: Any) -> "SavedTiles":
        if stored["version"] != _VERSION:
            raise ValueError(
                f"it has version {stored['version']}, and this release reads {_VERSION}"
            )
        saved = cls()
        for name, tiles in stored["matmuls"].items():
            saved.matmuls[name] = tuple(Tile._make(map(int, tiles[str(rows)])) for rows in ROWS)
        for name, tiles in stored["attention"].items():
            roles = (AttentionTile(*map(int, tiles[role])) for role in AttentionTiles._fields)
            saved.attention[name] = AttentionTiles(*roles)
        return saved

    def write(self, path: Path) -> None:
        stored = {
            "version": _VERSION,
            "matmuls": {name: dict(zip(ROWS, t, strict=True)) for name, t in self.matmuls.items()},
            "attention": {name: tiles._asdict() for name, tiles in self.attention.items()},
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        # A server that starts meanwhile sees the old file or the new one, never a part.
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps(stored) + "\n")
        draft.replace(path)


def tiles_path(device: torch.device) -> Path:
    """Beside Triton's compiled kernels, and like them for one kind of card and one Triton."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    name = re.sub(r"[^\w.]+", "-", f"{card} triton {triton.__version__}").lower()
    return Path(triton.knobs.cache.dir, "headrace-tiles", f"{name}.json")
