"""The `headrace` command. Only a command that runs a model imports the web stack and torch."""

import os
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


class _ServeCommand(flags.SettingsCommand):
    own_flags: ClassVar = {
        "dry_run": flags.Flag(
            "--dry-run",
            lambda _: {"dry_run": True},
            flags.Takes.NOTHING,
            section="Options",
            usage="--dry-run",
            help="Say what would be loaded and what would fit, without fetching any weights.",
        )
    }


@cli.command(cls=_ServeCommand)
def serve(ctx: typer.Context) -> None:
    """Serve a model. Each flag is also a variable: --max-wait is HEADRACE_MAX_WAIT.

    As in vLLM, --model names the model too, --config FILE reads flags from YAML, and a number may
    be written 32k (32,000) or 32K (32,768). Its other flags are accepted, or say what to use.
    With `models:` in that file, one server has several models.
    """
    with flags.one_line_errors():
        if ctx.meta["dry_run"]:
            from headrace.app.process.preview import dry_run

            typer.echo(dry_run(ctx.obj, ctx.meta["models"]))
        else:
            from headrace.app.process.launch import launch

            launch(ctx.obj, models=ctx.meta["models"])


@cli.command(cls=flags.SettingsCommand)
def pull(ctx: typer.Context) -> None:
    """Download all that `serve` would, given the same model and flags."""
    from headrace.app.process import preview

    with flags.one_line_errors():
        typer.echo(preview.pull(ctx.obj, ctx.meta["models"]))


@cli.command()
def models(
    download_dir: Annotated[
        Path | None,
        typer.Option(envvar="HEADRACE_DOWNLOAD_DIR", help="In place of the hub client's cache."),
    ] = None,
) -> None:
    """List the downloaded models, with the memory and the context that each would have here."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # which the hub's client reads as it is imported
    from headrace.app.process.preview import list_cached

    with flags.one_line_errors():
        typer.echo(list_cached(download_dir))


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
        files = ctx.meta["input"], ctx.meta["output"]
        raise typer.Exit(run_batch.run_batch(*files, ctx.obj, ctx.meta["models"]))


@cli.command(cls=flags.SettingsCommand)
def tune(ctx: typer.Context) -> None:
    """Time the GPU's kernels on a model's shapes, and save the fastest for later starts.

    It takes the model and the flags of `serve`. The answers stay the same, bit for bit.
    """
    from headrace.engine.core import tuning

    with flags.one_line_errors():
        for settings in ctx.meta["models"] or [ctx.obj]:
            tuning.tune(settings, typer.echo)


cli.command(cls=flags.SectionedCommand)(bench)


def main() -> None:
    cli(prog_name="headrace")


if __name__ == "__main__":
    main()
