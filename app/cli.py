"""The `headrace` command. Only `serve`, once it runs, imports the web stack and torch."""

from typing import Annotated, Any

import typer

from headrace.app import flags
from headrace.app.loadtest.cli import bench
from headrace.app.version import version
from headrace.engine.errors import StartupError

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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
    """Serve a model. Each flag is also a variable: --max-wait is HEADRACE_MAX_WAIT."""
    from headrace.app.process.launch import launch

    try:
        launch(flags.to_settings(given))
    except StartupError as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None


serve.__signature__ = flags.signature()  # type: ignore[attr-defined]
cli.command()(serve)
cli.command()(bench)


def main() -> None:
    cli(prog_name="headrace")


if __name__ == "__main__":
    main()
