"""Commands whose help comes in sections, and which read vLLM's command lines."""

from collections import defaultdict
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from headrace.app.flags.rewrite import UnknownFlagError, rewrite
from headrace.engine.errors import StartupError


class SectionedCommand(TyperCommand):
    """Each flag has a line to itself, so that no name is cut short on a narrow terminal."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                plain = "Options" if isinstance(parameter, TyperOption) else "Arguments"
                sections[getattr(parameter, "rich_help_panel", None) or plain].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                for names, meaning in records:
                    formatter.write_text(names)
                    with formatter.indentation(), formatter.indentation():
                        formatter.write_text(meaning)


class SettingsCommand(SectionedCommand):
    """For a command whose signature is that of the settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        try:
            arguments, notes = rewrite(args, takes_value)
        except StartupError as error:
            typer.echo(f"error: {' '.join(str(error).split())}", err=True)
            raise typer.Exit(2 if isinstance(error, UnknownFlagError) else 1) from None
        for note in notes:
            typer.echo(f"note: {note}", err=True)
        return super().parse_args(ctx, arguments)
