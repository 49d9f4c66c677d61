"""The commands that take the server's settings, and help that comes in sections."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, get_args

import typer
from typer.core import TyperCommand, TyperOption

from headrace.app.flags import llama_server, vllm
from headrace.app.flags.declared import declared_flags, to_settings
from headrace.app.flags.flag import BadValueError, Flag, MisuseError, Takes
from headrace.app.flags.models import read_models
from headrace.app.flags.parser import Parser
from headrace.engine.errors import StartupError
from headrace.engine.fields.declaration import Section


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2 if isinstance(error, MisuseError) else 1) from None


class SectionedCommand(TyperCommand):
    """Each flag has a line to itself, so that no name is cut short on a narrow terminal."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for title, usage, meaning in self.help_entries(ctx):
            sections[title].append((usage, meaning))
        for title, entries in sections.items():
            with formatter.section(title):
                for usage, meaning in entries:
                    formatter.write_text(usage)
                    with formatter.indentation(), formatter.indentation():
                        formatter.write_text(meaning)

    def help_entries(self, ctx: Any) -> Iterable[tuple[str, str, str]]:
        """Yields each flag's section, usage and meaning."""
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                plain = "Options" if isinstance(parameter, TyperOption) else "Arguments"
                yield getattr(parameter, "rich_help_panel", None) or plain, *record


class SettingsCommand(SectionedCommand):
    """Reads its words with `Parser`, since typer has no flags that take several words.

    Its function finds the `Settings` in `ctx.obj`, and the values of `own_flags` in `ctx.meta`.
    There "models" has the settings of each model that the --config file lists.
    """

    # By the name of their value. One that takes a value is required.
    own_flags: ClassVar[dict[str, Flag]] = {}
    short_names: ClassVar[dict[str, str]] = {}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [*llama_server.foreign_flags(), *vllm.foreign_flags()]
        flags += [*map(vllm.respelled, declared_flags()), *self.own_flags.values()]
        parser = Parser(
            flags, llama_server.SHORT | vllm.SHORT | self.short_names, llama_server.SHORT
        )
        with one_line_errors():
            try:
                parsed = parser.parse(args)
                if parsed.wants_help:
                    typer.echo(ctx.get_help())
                    raise typer.Exit
                for name, flag in self.own_flags.items():
                    if name not in parsed.values and flag.takes is not Takes.NOTHING:
                        raise BadValueError(f"{flag.name} is needed")
                    ctx.meta[name] = parsed.values.pop(name, False)
                ctx.obj = to_settings(parsed.values)
                ctx.meta["models"] = read_models(parsed.values, parsed.models)
            except BadValueError as error:
                ctx.fail(str(error))
        for note in parsed.notes:
            typer.echo(f"note: {note}", err=True)
        return []

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", "[MODEL]"]

    def help_entries(self, ctx: Any) -> Iterable[tuple[str, str, str]]:
        yield from super().help_entries(ctx)
        listed = [flag for flag in declared_flags() if flag.section]
        listed.sort(key=lambda flag: get_args(Section).index(flag.section))
        for flag in (*self.own_flags.values(), *listed):
            yield flag.section, flag.usage, flag.help
