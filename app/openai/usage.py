"""Token counts in OpenAI's shape."""

from typing import Any

from headrace.engine.frontend.generation import Generation


def usage(generation: Generation, completion_tokens: int) -> dict[str, Any]:
    prompt_tokens = generation.prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
