"""The command line of `headrace serve`: our own flags, and those of other servers."""

from headrace.app.flags.command import SectionedCommand, SettingsCommand, one_line_errors
from headrace.app.flags.flag import Flag, Takes

__all__ = ["Flag", "SectionedCommand", "SettingsCommand", "Takes", "one_line_errors"]
