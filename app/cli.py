"""The `headrace` command. Only a command that runs a model imports the web stack and torch."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.app import flags
from headrace.app.loadtest.cli import bench
from headrace.app.version import version
from headrace.engine.errors import StartupError

cli = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut the flags' names short at 80 columns
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"headrace {version()}")
        raise typer.Exit


@cli.callback()
def headrace(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An OpenAI-compatible LLM server with its own engine."""


def serve(**given: Any) -> None:
    """Serve a model. Each flag is also a variable: --max-wait is HEADRACE_MAX_WAIT.

    As in vLLM, --model names the model too, --config FILE reads flags from YAML, and a number may
    be written 32k (32,000) or 32K (32,768). Its other flags are accepted, or say what to use.
    """
    from headrace.app.process.launch import launch

    with _one_line_errors():
        launch(flags.to_settings(given))


def run_batch(
    *,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch format.")
    ],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="Where the answers go.")],
    **given: Any,
) -> None:
    """Answer a file of requests without a server. Run it again to resume.

    It takes the model and the flags of `serve`.
    """
    from headrace.app.process import run_batch

    with _one_line_errors():
        raise typer.Exit(run_batch.run_batch(input_file, output_file, flags.to_settings(given)))


def tune(**given: Any) -> None:
    """Time the GPU's kernels on a model's shapes, and save the fastest for later starts.

    It takes the model and the flags of `serve`. The answers stay the same, bit for bit.
    """
    from headrace.engine.core import tuning

    with _one_line_errors():
        tuning.tune(flags.to_settings(given), typer.echo)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None


serve.__signature__ = flags.signature()  # type: ignore[attr-defined]
cli.command(cls=flags.SettingsCommand)(serve)
*_files, _ = inspect.signature(run_batch).parameters.values()
run_batch.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_files, *flags.signature().parameters.values()]
)
cli.command(cls=flags.SettingsCommand)(run_batch)
tune.__signature__ = flags.signature()  # type: ignore[attr-defined]
cli.command(cls=flags.SettingsCommand)(tune)
cli.command(cls=flags.SectionedCommand)(bench)


def main() -> None:
    cli(prog_name="headrace")


if __name__ == "__main__":
    main()
