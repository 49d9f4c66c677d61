"""The fields that chat and completion requests share, and the engine parameters that they mean."""

from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from headrace.app.http.routing import Schema
from headrace.app.openai.foreign_fields import FOREIGN_SAMPLING_FIELDS
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams

# A long list of wrong items is one error, not a million.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]

_UNSET = -1  # as max_tokens, no limit; as seed, a random one
_GUIDED: tuple[tuple[Literal["json", "regex", "choice", "grammar"], str], ...] = (
    ("json", "guided_json"),
    ("regex", "guided_regex"),
    ("choice", "guided_choice"),
    ("grammar", "guided_grammar"),
    ("json", "json_schema"),
    ("regex", "regex"),
    ("grammar", "grammar"),
    ("grammar", "ebnf"),
)
_SAME_NAME = (
    "n",
    "best_of",
    "use_beam_search",
    "length_penalty",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "cache_salt",
    "max_tokens",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "truncate_prompt_tokens",
    "prompt_logprobs",
    "logprobs_mode",
)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Schema):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | bool | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Schema):
    model_config = ConfigDict(extra="allow")  # a structural tag's fields stand beside `type`

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None

    def to_grammar(self) -> Grammar | None:
        param = "response_format"
        if self.type == "text":
            return None
        if self.type == "json_object":
            if (schema := (self.model_extra or {}).get("schema")) not in (None, {}):  # llama.cpp's
                return Grammar("json", _json_text(schema, param), param, strict=False)
            return Grammar("json_object", param=param)
        if self.type == "structural_tag":
            tag = {"type": self.type, **(self.model_extra or {})}
            return Grammar("structural_tag", _json_text(tag, param), param)
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise InvalidRequestError("response_format needs json_schema.schema", param)
        source = _json_text(self.json_schema.schema_, param)
        return Grammar("json", source, param, strict=bool(self.json_schema.strict))


class StructuredOutputs(Schema):
    unhonoured: ClassVar = {
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None

    def to_grammar(self) -> Grammar | None:
        param = "structured_outputs"
        sources: dict[Any, Any] = {
            "json": self.json_,
            "regex": self.regex,
            "choice": self.choice,
            "grammar": self.grammar,
            "json_object": "" if self.json_object else None,
            "structural_tag": self.structural_tag,
        }
        given = [(kind, source) for kind, source in sources.items() if source is not None]
        if len(given) > 1:
            kinds = " and ".join(kind for kind, _ in given)
            raise InvalidRequestError(f"{param} takes one constraint, not {kinds}", param)
        return Grammar(given[0][0], _json_text(given[0][1], param), param) if given else None


class SamplingRequest(Schema):
    """The engine checks the ranges, so that every protocol has the same."""

    unhonoured: ClassVar = FOREIGN_SAMPLING_FIELDS

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None follows the server's flag

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0

    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range; the engine's is wider
    top_p: float | None = None
    top_k: int | None = Field(None, lt=1 << 63)
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = _UNSET  # llama.cpp's window for the penalties
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] = Field(default_factory=dict)
    allowed_token_ids: TokenIds | None = None
    bad_words: Texts | Literal[""] = Field(default_factory=list)
    cache_salt: str = Field(
        "", max_length=1024, validation_alias=AliasChoices("cache_salt", "extra_key")
    )
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None  # vLLM's older names for its fields
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | str | None = None  # llama.cpp's and SGLang's names for them
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    max_tokens: int | None = None
    n_predict: int | None = None  # llama.cpp's name for it; below 0, the rest of the context
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Texts = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list)
    include_stop_str_in_output: bool = Field(
        False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )

    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None

    def to_grammar(self) -> Grammar | None:
        fields = (self.response_format, self.structured_outputs)
        grammars = [grammar for field in fields if field and (grammar := field.to_grammar())]
        for kind, param in _GUIDED:
            if (source := getattr(self, param)) not in (None, ""):
                grammars.append(Grammar(kind, _json_text(source, param), param))
        if len(grammars) > 1:
            message = f"give either {grammars[0].param} or {grammars[1].param}, not both"
            raise InvalidRequestError(message, grammars[1].param)
        return grammars[0] if grammars else None

    def to_params(self, **overrides: Any) -> SamplingParams:
        """`overrides` are fields of `SamplingParams` that the route works out itself."""
        values = {name: getattr(self, name) for name in _SAME_NAME}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        values["stop"] = tuple(filter(None, stops))  # forms send "" for no stop string
        values["bad_words"] = tuple(self.bad_words)
        if "grammar" not in overrides:
            values["grammar"] = self.to_grammar()
        values["seed"] = None if self.seed == _UNSET else self.seed
        values |= overrides
        if self.n_predict is not None:
            values["max_tokens"] = max(self.n_predict, _UNSET)
        if values["max_tokens"] == _UNSET:
            values["max_tokens"] = None
        self._check_penalty_window()
        return SamplingParams(**values)

    def _check_penalty_window(self) -> None:
        repeats = self.repetition_penalty not in (None, 1)
        if self.repeat_last_n != _UNSET and (
            repeats or self.presence_penalty or self.frequency_penalty
        ):
            message = "repeat_last_n must be -1 or absent: penalties here cover the whole text"
            raise InvalidRequestError(message, "repeat_last_n")


def _json_text(source: Any, param: str) -> str:
    try:
        return source if isinstance(source, str) else orjson.dumps(source).decode()
    except orjson.JSONEncodeError as error:
        raise InvalidRequestError(f"{param} cannot be read: {error}", param) from None
