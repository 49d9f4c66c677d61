"""A vision model's own image processor."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers


@lru_cache(maxsize=4)
def load_processor(folder: Path) -> Any:
    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
