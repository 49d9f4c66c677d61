"""The one table of tiny drafters. Each row saves one with its target, and returns a `Drafted`."""

from functools import partial

import pytest

from tests.drafters import assistant, dflash, mtp

DRAFTERS = {
    "qwen3.5-mtp": partial(mtp.save_qwen, "qwen3.5"),
    "qwen3.5-moe-mtp": partial(mtp.save_qwen, "qwen3.5-moe"),
    "qwen4-mtp": partial(mtp.save_qwen4, "qwen4-moe-two-tables"),
    "deepseek-mtp": partial(mtp.save_deepseek, "deepseek-v3"),
    "glm4-flash-mtp": partial(mtp.save_deepseek, "glm4-flash-whole-queries"),
    "glm4-mtp": partial(mtp.save_deepseek, "glm4-moe"),
    "gemma4-assistant": partial(assistant.save, "gemma4-small", clusters=True),
    "gemma4-unified-assistant": partial(assistant.save, "gemma4-unified"),
    "qwen3.5-dflash": partial(dflash.save, "qwen3.5", [0, 1]),
    "gemma4-dflash-window": partial(dflash.save, "gemma4-small", [2, 0], window=9),
}
QUICK = ["qwen3.5-mtp"]
MOSTLY_SLOW = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DRAFTERS]
