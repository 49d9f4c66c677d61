"""The flags as one value, checked against each other before anything is sent."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import orjson

from headrace.app.loadtest.errors import LoadTestError
from headrace.app.loadtest.results import Load, Targets

_SECONDS = ("timeout", "duration", "confirm_duration", "slo_latency", "slo_ttft", "slo_tpot")
_EXCLUSIVE = (
    ("concurrency", "rate"),
    ("requests", "duration"),
    ("dataset", "input_tokens"),
    ("dataset", "prefix_tokens"),
)
# The figures are worked out from these, so --extra-body must not change them unseen.
_OWN_FIELDS = {
    "model": "--model",
    "prompt": "--dataset",
    "messages": "--dataset",
    "n": "--n",
    "stream": "--stream",
    "max_tokens": "--output-tokens",
    "ignore_eos": "--ignore-eos",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `app.loadtest.cli.bench` for each field's meaning and default."""

    url: str | None
    model: str | None
    api_key: str | None
    timeout: float
    retries: int
    concurrency: str | None
    rate: str | None
    requests: int | None
    duration: float | None
    warmup: int
    endpoint: Literal["completions", "chat"] | None
    stream: bool
    n: int
    dataset: Path | None
    dataset_encoding: str | None
    input_tokens: int | None
    prefix_tokens: int
    output_tokens: int | None
    ignore_eos: bool | None
    token_ids: bool
    vocab_size: int
    extra_body: str
    seed: int | None
    slo_latency: float | None
    slo_ttft: float | None
    slo_tpot: float | None
    percentile: float
    find_max: bool
    max_load: int
    confirm_duration: float
    label: str | None
    json_file: Path | None
    csv_file: Path | None
    html_file: Path | None
    overlay: list[Path] | None

    def __post_init__(self) -> None:
        for name in _SECONDS:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise LoadTestError(f"{_flag(name)} must be above 0 seconds, not {value:g}")
        for one, other in _EXCLUSIVE:
            if getattr(self, one) and getattr(self, other):
                raise LoadTestError(f"give {_flag(one)} or {_flag(other)}, not both")
        self._check_targets()
        self._check_files()
        self.extra_fields()

    def targets(self) -> Targets | None:
        if not (self.slo_latency or self.slo_ttft or self.slo_tpot):
            return None
        return Targets(
            latency=self.slo_latency,
            ttft=self.slo_ttft,
            tpot=self.slo_tpot,
            percentile=self.percentile,
        )

    def loads(self) -> list[Load]:
        """Those to run in turn; for a search, the one to start from."""
        if self.rate is not None:
            return [Load(kind="rate", level=level) for level in _levels("rate", self.rate)]
        default = "1" if self.find_max else "8"
        levels = _levels("concurrency", default if self.concurrency is None else self.concurrency)
        if not all(level.is_integer() for level in levels):
            raise LoadTestError(f"--concurrency takes whole numbers, not {self.concurrency!r}")
        return [Load(kind="concurrency", level=level) for level in levels]

    def extra_fields(self) -> dict[str, Any]:
        try:
            fields = orjson.loads(self.extra_body)
        except orjson.JSONDecodeError as error:
            raise LoadTestError(f"--extra-body is not JSON: {error}") from error
        if not isinstance(fields, dict):
            raise LoadTestError('--extra-body must be an object, such as {"temperature": 0}')
        for name, flag in _OWN_FIELDS.items():
            if name in fields:
                raise LoadTestError(f"--extra-body cannot set {name}: use {flag}")
        return fields

    def _check_targets(self) -> None:
        loads = self.loads()
        if not 0 < self.percentile <= 100:
            raise LoadTestError("--percentile must be above 0 and at most 100")
        if not self.stream and (self.slo_ttft or self.slo_tpot):
            raise LoadTestError("--slo-ttft and --slo-tpot cannot be measured with --no-stream")
        if self.find_max and not self.targets():
            raise LoadTestError("--find-max needs --slo-latency, --slo-ttft or --slo-tpot")
        if self.find_max and len(loads) > 1:
            raise LoadTestError("--find-max starts from one load, not from a list")

    def _check_files(self) -> None:
        if not self.url and not self.overlay:
            raise LoadTestError("give a server's URL, or saved results with --overlay")
        if not self.url and self.json_file:
            raise LoadTestError("--json saves a new run, so it needs a URL")
        taken = {path.resolve() for path in (self.dataset, *(self.overlay or ())) if path}
        for path in filter(None, (self.json_file, self.csv_file, self.html_file)):
            if path.is_dir():
                raise LoadTestError(f"cannot write {path}: it is a folder")
            if not path.parent.is_dir():
                raise LoadTestError(f"cannot write {path}: there is no folder {path.parent}")
            if path.resolve() in taken:
                raise LoadTestError(f"cannot write {path}: another flag names the same file")
            taken.add(path.resolve())


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _levels(name: str, text: str) -> list[float]:
    try:
        levels = [float(part) for part in text.split(",")]
    except ValueError:
        levels = []
    if not levels or not all(0 < level < math.inf for level in levels):
        raise LoadTestError(f"{_flag(name)} takes numbers above 0, such as 1,4,16, not {text!r}")
    return levels
