"""The flags of `headrace bench`. Everything else is imported only when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.app.loadtest.errors import LoadTestError

_SERVER, _LOAD, _REQUESTS, _TARGET, _OUTPUT = "Server", "Load", "Requests", "Target", "Output"


class Endpoint(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"


def _flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def bench(
    url: Annotated[
        str | None, typer.Argument(help="The server, with or without /v1.", metavar="URL")
    ] = None,
    model: Annotated[
        str | None, _flag(_SERVER, "Default: the first that the server lists.")
    ] = None,
    api_key: Annotated[
        str | None, _flag(_SERVER, "Sent as a bearer token.", envvar="HEADRACE_API_KEY")
    ] = None,
    timeout: Annotated[float, _flag(_SERVER, "Seconds for a request, retries included.")] = 600,
    retries: Annotated[int, _flag(_SERVER, "Further tries after a refusal.", min=0)] = 0,
    concurrency: Annotated[
        str | None,
        _flag(_LOAD, "Closed loop: so many clients. 1,4,16 runs each. Default: 8.", metavar="N,.."),
    ] = None,
    rate: Annotated[
        str | None,
        _flag(_LOAD, "Open loop: Poisson arrivals a second. 1,2,4 runs each.", metavar="R,.."),
    ] = None,
    requests: Annotated[int | None, _flag(_LOAD, "Requests at each load.", min=1)] = None,
    duration: Annotated[float | None, _flag(_LOAD, "Seconds of sending at each load.")] = None,
    warmup: Annotated[int, _flag(_LOAD, "Unmeasured requests at the start.", min=0)] = 1,
    endpoint: Annotated[
        Endpoint | None, _flag(_REQUESTS, "Default: chat for conversations, else completions.")
    ] = None,
    stream: Annotated[bool, _flag(_REQUESTS, "Stream the replies.")] = True,
    n: Annotated[int, _flag(_REQUESTS, "Hypotheses for each prompt.", "--n", min=1)] = 1,
    dataset: Annotated[
        Path | None, _flag(_REQUESTS, "Prompts in JSON Lines, ShareGPT JSON or CSV.")
    ] = None,
    dataset_encoding: Annotated[
        str | None, _flag(_REQUESTS, "Such as cp1252. Default: UTF-8 or UTF-16.", metavar="NAME")
    ] = None,
    input_tokens: Annotated[
        int | None, _flag(_REQUESTS, "A synthetic prompt's own length. Default: 128.", min=1)
    ] = None,
    prefix_tokens: Annotated[
        int, _flag(_REQUESTS, "A prefix that all synthetic prompts share.", min=0)
    ] = 0,
    output_tokens: Annotated[
        int | None, _flag(_REQUESTS, "max_tokens. Default: the dataset's, or 128.", min=1)
    ] = None,
    ignore_eos: Annotated[
        bool | None, _flag(_REQUESTS, "Generate to max_tokens. Default: on, unless --dataset.")
    ] = None,
    token_ids: Annotated[
        bool, _flag(_REQUESTS, "Synthetic completions as exact token ids, or else as words.")
    ] = True,
    vocab_size: Annotated[int, _flag(_REQUESTS, "Synthetic ids stay below this.", min=2)] = 30000,
    extra_body: Annotated[
        str, _flag(_REQUESTS, "An object merged into each request.", metavar="JSON")
    ] = "{}",
    seed: Annotated[
        int | None, _flag(_REQUESTS, "Of prompts and arrivals. Default: new for each run.")
    ] = None,
    slo_latency: Annotated[float | None, _flag(_TARGET, "Seconds for a whole request.")] = None,
    slo_ttft: Annotated[float | None, _flag(_TARGET, "Seconds to the first token.")] = None,
    slo_tpot: Annotated[float | None, _flag(_TARGET, "Seconds for each later token.")] = None,
    percentile: Annotated[
        float, _flag(_TARGET, "A load passes if this percentage of requests meets the targets.")
    ] = 90,
    find_max: Annotated[
        bool, _flag(_TARGET, "Search for the highest load that passes.", "--find-max")
    ] = False,
    max_load: Annotated[int, _flag(_TARGET, "The search goes no higher.", min=1)] = 1024,
    confirm_duration: Annotated[
        float, _flag(_TARGET, "Seconds for which the load found must hold.")
    ] = 60,
    label: Annotated[str | None, _flag(_OUTPUT, "This run's name. Default: the host.")] = None,
    json_file: Annotated[Path | None, _flag(_OUTPUT, "Save the results.", "--json")] = None,
    csv_file: Annotated[Path | None, _flag(_OUTPUT, "Write a row for each load.", "--csv")] = None,
    html_file: Annotated[
        Path | None, _flag(_OUTPUT, "Write a report with plots.", "--html")
    ] = None,
    overlay: Annotated[
        list[Path] | None, _flag(_OUTPUT, "Saved results to show too. Repeatable; needs no URL.")
    ] = None,
) -> None:
    """Load-test an OpenAI-compatible server: how much can it take within a latency target?"""
    given = dict(locals())
    from headrace.app.loadtest.command import run_command
    from headrace.app.loadtest.options import Options

    try:
        status = run_command(Options(**given))
    except LoadTestError as error:
        typer.echo(f"error: {error}", err=True)
        status = 2
    raise typer.Exit(status)
