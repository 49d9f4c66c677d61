"""Shortens a text that is to be embedded."""

from collections.abc import Sequence

from headrace.engine.frontend.async_engine import AsyncEngine


def keep_start(engine: AsyncEngine, token_ids: Sequence[int], most: int | None) -> list[int]:
    """The start, and the marker that closes a text, as models were trained. -1: all that fit."""
    most = engine.limits.max_model_len if most == -1 else most
    if most is None or len(token_ids) <= most:
        return list(token_ids)
    closing = [token_ids[-1]] if token_ids[-1] in engine.tokenizer.special_tokens else []
    return [*token_ids[: most - len(closing)], *closing]
