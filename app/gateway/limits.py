"""The stated limits on one request, whatever protocol brought it."""

from collections.abc import Sequence

from headrace.app.settings import Settings
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import SamplingParams


def check_request_size(settings: Settings, params: SamplingParams, prompts: int = 1) -> None:
    stops: Sequence[str] = params.stop_strings
    for param, what, size, limit in (
        ("n", "choices", params.n, "max_n"),
        ("best_of", "candidates", params.width, "max_n"),
        ("prompt", "prompts", prompts, "max_prompts"),
        ("stop", "stop strings", len(stops), "max_stops"),
        ("stop", "characters in a stop string", max(map(len, stops), default=0), "max_stop_chars"),
        ("stop_token_ids", "stop tokens", len(params.stop_token_ids), "max_logit_bias"),
        ("logit_bias", "logit_bias entries", len(params.logit_bias), "max_logit_bias"),
    ):
        check_limit(settings, limit, size, what, param)
    if prompts > 1:
        sequences = prompts * params.width
        check_limit(settings, "max_prompts", sequences, "sequences (prompts times n)", "n")


def check_limit(settings: Settings, limit: str, size: int, what: str, param: str | None) -> None:
    """`limit` names a setting. The error names its flag, so that an operator can raise it."""
    if size > (most := getattr(settings, limit)):
        flag = "--" + limit.replace("_", "-")
        message = f"the request has {size} {what}, and the limit is {most} ({flag})"
        raise InvalidRequestError(message, param)
