"""What a run found: the stored format of `--json`. Times are in seconds.

Within a version, fields may be added with defaults, and none may change its meaning.
"""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from headrace.app.loadtest.errors import LoadTestError

VERSION = 1

Phase = Literal["run", "search", "confirm"]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Load(_Record):
    kind: Literal["concurrency", "rate"]
    level: float

    def __str__(self) -> str:
        if self.kind == "rate":
            return f"{self.level:g} req/s"
        return f"{self.level:g} client" + ("" if self.level == 1 else "s")


class Targets(_Record):
    latency: float | None = None
    ttft: float | None = None
    tpot: float | None = None
    percentile: float = 90

    def __str__(self) -> str:
        limits = {"total": self.latency, "first token": self.ttft, "per token": self.tpot}
        terms = [f"{name} within {limit:g} s" for name, limit in limits.items() if limit]
        return f"{' and '.join(terms)} at p{self.percentile:g}"


class Workload(_Record):
    endpoint: Literal["completions", "chat"] = "completions"
    stream: bool = True
    n: int = 1
    dataset: str | None = None
    dataset_prompts: int | None = None
    input_tokens: int | None = None
    prefix_tokens: int = 0
    output_tokens: int | None = None  # None: as each entry of the dataset says
    ignore_eos: bool = True
    token_ids: bool = True
    vocab_size: int = 30000
    extra_body: dict[str, Any] = {}
    seed: int = 0

    def __str__(self) -> str:
        prefix = f"{self.prefix_tokens} shared + " if self.prefix_tokens else ""
        terms = [
            self.endpoint,
            "streamed" if self.stream else "not streamed",
            self.dataset or f"{prefix}{self.input_tokens} tokens in",
            f"{self.output_tokens} out" if self.output_tokens else "",
            f"{self.n} hypotheses" if self.n > 1 else "",
            orjson.dumps(self.extra_body).decode() if self.extra_body else "",
        ]
        return ", ".join(filter(None, terms))


class Spread(_Record):
    median: float
    p90: float
    p99: float


class Stage(_Record):
    """One load, held for a while. Rates and times are those of the requests that succeeded."""

    phase: Phase
    load: Load
    seconds: float
    sent: int
    succeeded: int
    refused: int
    errors: int
    retries: int
    cut_short: int  # replies with fewer tokens than ignore_eos should have given
    input_tokens: int | None  # None: the server did not report its usage
    output_tokens: int | None
    requests_per_second: float
    input_tokens_per_second: float | None
    output_tokens_per_second: float | None
    goodput: float  # requests a second that succeeded within every target
    attainment: float  # their share of all that were sent
    passed: bool | None  # None: there were no targets
    ttft: Spread | None
    tpot: Spread | None
    latency: Spread | None
    failures: dict[str, int]  # the commonest causes of refusals and errors
    client_cpu: float  # the load tester's own share of one core


class Finding(_Record):
    """How a search ended."""

    highest: Load | None  # passed and confirmed
    at_ceiling: bool = False  # nothing higher was allowed, so the limit lies beyond


class Results(_Record):
    version: int = VERSION
    label: str
    url: str
    model: str
    started: datetime
    workload: Workload
    targets: Targets | None = None
    stages: list[Stage] = []
    finding: Finding | None = None
    interrupted: bool = False


def load_results(path: Path) -> Results:
    try:
        stored = orjson.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LoadTestError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LoadTestError(f"{path} is not a file from --json: {error}") from error
    if not isinstance(stored, dict) or "version" not in stored:
        raise LoadTestError(f"{path} is not a file from --json: it has no version")
    if stored["version"] != VERSION:
        raise LoadTestError(
            f"{path} has format version {stored['version']!r}; this Headrace reads {VERSION}"
        )
    try:
        return Results.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise LoadTestError(f"{path} is damaged at {place}: {first['msg']}") from error
