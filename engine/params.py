"""How to decode: the parameters of a request, checked when they are made."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.engine.errors import InvalidRequestError
from headrace.engine.fields.coercion import coerce_fields


@dataclass(frozen=True)
class Grammar:
    """A language that the output must belong to.

    `source` is JSON text for "json" (a schema), "choice" (a list of strings) and
    "structural_tag", a pattern for "regex", and Lark or GBNF for "grammar".
    `param` names the request field that an invalid grammar is blamed on.
    Unless `strict`, keywords of a "json" schema that cannot be enforced are passed over.
    `prefill` is the start of the answer, where the prompt already ends with it.
    """

    kind: Literal["json", "json_object", "regex", "choice", "grammar", "structural_tag"]
    source: str = ""
    param: str = field(default="grammar", compare=False)
    strict: bool = True
    prefill: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            object.__setattr__(self, "source", _json_text(self.source))


def _json_text(source: Any) -> str:
    """Of a dict, a list, or a pydantic model's schema."""
    if hasattr(source, "model_json_schema"):
        source = source.model_json_schema()
    try:
        if isinstance(source, dict | list):
            return json.dumps(source)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"grammar is not JSON: {error}", "grammar") from None
    message = "grammar must be a Grammar, or a JSON schema as a dict or a pydantic model"
    raise InvalidRequestError(message, "grammar")


@dataclass(frozen=True)
class Reasoning:
    """The markers around a think block. Stop strings and grammars apply only after it."""

    start: str = "<think>"
    end: str = "</think>"
    opened: bool = False  # the prompt already holds `start`
    answer: str = ""  # a marker before the answer, if there is one: stop strings wait for it
    # After so many tokens of thought, `end` is dictated. A grammar is the same whatever it is.
    budget: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        coerce_fields(self)
        if not (self.start and self.end):
            raise InvalidRequestError("a think block's markers must not be empty", "reasoning")
        if self.budget is not None and self.budget < 0:
            raise InvalidRequestError("a thinking budget must be at least 0", "reasoning")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A sampling value left at None follows the model's generation_config.json, then OpenAI.

    Logits are shaped in this order: bias, penalties, mask, temperature, top_k, top_p, min_p.
    """

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    grammar: Grammar | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    adapter: str | None = None  # the name of a LoRA adapter; None: the served model

    max_tokens: int | None = None  # None: the rest of the context
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    reasoning: Reasoning | None = None

    skip_special_tokens: bool = True
    kept_special_tokens: Sequence[str] = ()  # shown even so, for a parser that needs them
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keep the last so many; -1: as many as fit

    logprobs: int | None = None  # how many alternatives beside the chosen token
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None  # None: the server's, or raw

    def __post_init__(self) -> None:
        coerce_fields(self)
        if not isinstance(self.grammar, Grammar | None):  # a schema
            object.__setattr__(self, "grammar", Grammar("json", _json_text(self.grammar)))
        self._check_ranges()
        self._check_combinations()

    @property
    def width(self) -> int:
        """How many sequences one prompt grows into."""
        return self.best_of or self.n

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def _check_ranges(self) -> None:
        for name, low, high in _RANGES:
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise InvalidRequestError(f"{name} must be {bounds}, not {value}", name)
        for name in ("top_p", "repetition_penalty", "truncate_prompt_tokens"):
            if getattr(self, name) == 0:
                raise InvalidRequestError(f"{name} must not be 0", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequestError("logit_bias values must be within -100 and 100", "logit_bias")
        if "" in self.stop_strings:
            raise InvalidRequestError("a stop string must not be empty", "stop")
        if isinstance(self.bad_words, str) or "" in self.bad_words:
            raise InvalidRequestError("bad_words must be a list of words, none empty", "bad_words")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise InvalidRequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        if not isinstance(self.adapter, str | None):
            raise InvalidRequestError("adapter must be an adapter's name", "adapter")
        if self.logprobs_mode not in (None, "raw", "processed"):
            raise InvalidRequestError("logprobs_mode must be raw or processed", "logprobs_mode")

    def _check_combinations(self) -> None:
        if self.width < self.n:
            raise InvalidRequestError("best_of must be at least n", "best_of")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError("min_tokens must not exceed max_tokens", "min_tokens")
        if not self.use_beam_search:
            if self.length_penalty != 1:
                raise InvalidRequestError("length_penalty needs use_beam_search", "length_penalty")
            return
        for name, neutral in (("top_p", (1,)), ("top_k", (0, -1)), ("min_p", (0,))):
            if getattr(self, name) not in (None, *neutral):
                raise InvalidRequestError(f"{name} cannot be used with beam search", name)


_RANGES = (
    ("n", 1, math.inf),
    ("best_of", 1, math.inf),
    ("length_penalty", -10, 10),
    ("temperature", 0, 100),
    ("top_p", 0, 1),
    ("top_k", -1, math.inf),
    ("min_p", 0, 1),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
    ("repetition_penalty", 0, 100),
    ("max_tokens", 0, math.inf),
    ("min_tokens", 0, math.inf),
    ("truncate_prompt_tokens", -1, math.inf),
    ("logprobs", 0, math.inf),
    ("prompt_logprobs", 0, math.inf),
)
