"""The stated limits on one request, whatever protocol brought it."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.app.settings import Settings
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import SamplingParams

_TOKEN_BYTES = 4
_LOGPROB_BYTES = 64


def check_request_size(settings: Settings, params: SamplingParams, prompts: int = 1) -> None:
    stops: Sequence[str] = params.stop_strings
    words = params.bad_words
    for param, what, size, limit in (
        ("n", "choices", params.n, "max_n"),
        ("best_of", "candidates", params.width, "max_n"),
        ("prompt", "prompts", prompts, "max_prompts"),
        ("stop", "stop strings", len(stops), "max_stops"),
        ("stop", "characters in a stop string", max(map(len, stops), default=0), "max_stop_chars"),
        ("stop_token_ids", "stop tokens", len(params.stop_token_ids), "max_logit_bias"),
        ("logit_bias", "logit_bias entries", len(params.logit_bias), "max_logit_bias"),
        ("bad_words", "bad words", len(words), "max_logit_bias"),
        (
            "bad_words",
            "characters in a bad word",
            max(map(len, words), default=0),
            "max_stop_chars",
        ),
    ):
        check_limit(settings, limit, size, what, param)
    if prompts > 1:
        sequences = prompts * params.width
        check_limit(settings, "max_prompts", sequences, "sequences (prompts times n)", "n")


def bound_reply(
    settings: Settings, params: SamplingParams, prompts: Sequence[int], context: int, *, echo: bool
) -> SamplingParams:
    """Refuse a reply that could grow too large, or give it the `max_tokens` that it lacks.

    `prompts` has their lengths in tokens. With `echo`, each choice repeats its prompt.
    """
    kept = min(params.truncate_prompt_tokens or context, context)
    lengths = [min(length, kept if kept > 0 else context) for length in prompts]
    for_prompts = sum(lengths) * _logprob_bytes(params.prompt_logprobs)
    if echo:
        for_prompts = (for_prompts + sum(lengths) * _TOKEN_BYTES) * params.n
    logprobs = params.logprobs
    if logprobs is None and params.width > params.n:
        logprobs = 0  # the candidates are held with the logprobs that rank them
    each_step = len(lengths) * params.width * (_TOKEN_BYTES + _logprob_bytes(logprobs))
    if params.max_tokens is None:
        most = max((settings.max_reply_bytes - for_prompts) // each_step, params.min_tokens, 1)
        if most >= context - min(lengths):
            return params
        params = replace(params, max_tokens=max(1, min(most, context - max(lengths))))
    size = for_prompts + each_step * min(params.max_tokens or 0, context)
    what = "bytes of reply to come, by its tokens, logprobs and choices"
    blamed = "n" if params.n > 1 else "prompt" if 2 * for_prompts > size else "max_tokens"
    check_limit(settings, "max_reply_bytes", size, what, blamed)
    return params


def _logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else (1 + max(alternatives, 0)) * _LOGPROB_BYTES


def check_limit(settings: Settings, limit: str, size: int, what: str, param: str | None) -> None:
    """`limit` names a setting. The error names its flag, so that an operator can raise it."""
    if size > (most := getattr(settings, limit)):
        flag = "--" + limit.replace("_", "-")
        message = f"the request has {size} {what}, and the limit is {most} ({flag})"
        raise InvalidRequestError(message, param)
