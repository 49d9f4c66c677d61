"""The `headrace` command. Only a command that runs a model imports the web stack and torch."""

from pathlib import Path
from typing import Annotated, ClassVar

import typer

from headrace.app import flags
from headrace.app.loadtest.cli import bench
from headrace.app.version import version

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


@cli.command(cls=flags.SettingsCommand)
def serve(ctx: typer.Context) -> None:
    """Serve a model. Each flag is also a variable: --max-wait is HEADRACE_MAX_WAIT.

    As in vLLM, --model names the model too, --config FILE reads flags from YAML, and a number may
    be written 32k (32,000) or 32K (32,768). Its other flags are accepted, or say what to use.
    """
    from headrace.app.process.launch import launch

    with flags.one_line_errors():
        launch(ctx.obj)


def _file_flag(name: str, help: str) -> flags.Flag:
    flag = f"--{name}-file"
    usage = f"-{name[0]}, {flag} PATH"
    return flags.Flag(
        flag, lambda words: {name: Path(words[0])}, section="Options", usage=usage, help=help
    )


class _RunBatchCommand(flags.SettingsCommand):
    own_flags: ClassVar = {
        "input": _file_flag("input", "Requests, in OpenAI's batch format."),
        "output": _file_flag("output", "Where the answers go."),
    }
    short_names: ClassVar = {"-i": "--input-file", "-o": "--output-file"}


@cli.command(cls=_RunBatchCommand)
def run_batch(ctx: typer.Context) -> None:
    """Answer a file of requests without a server. Run it again to resume.

    It takes the model and the flags of `serve`.
    """
    from headrace.app.process import run_batch

    with flags.one_line_errors():
        raise typer.Exit(run_batch.run_batch(ctx.meta["input"], ctx.meta["output"], ctx.obj))


@cli.command(cls=flags.SettingsCommand)
def tune(ctx: typer.Context) -> None:
    """Time the GPU's kernels on a model's shapes, and save the fastest for later starts.

    It takes the model and the flags of `serve`. The answers stay the same, bit for bit.
    """
    from headrace.engine.core import tuning

    with flags.one_line_errors():
        tuning.tune(ctx.obj, typer.echo)


cli.command(cls=flags.SectionedCommand)(bench)


def main() -> None:
    cli(prog_name="headrace")


if __name__ == "__main__":
    main()
