"""The one table of tiny drafters. Each row saves one with its target, and returns a `Drafted`."""

from functools import partial

import pytest

from tests.drafters import mtp

DRAFTERS = {
    "qwen3.5-mtp": partial(mtp.save_qwen, "qwen3.5"),
    "qwen3.5-moe-mtp": partial(mtp.save_qwen, "qwen3.5-moe"),
}
QUICK = ["qwen3.5-mtp"]
MOSTLY_SLOW = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DRAFTERS]
