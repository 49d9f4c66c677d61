"""The command line of `headrace serve`: our own flags, and those that vLLM's users bring."""

from headrace.app.flags.command import SectionedCommand, SettingsCommand, one_line_errors
from headrace.app.flags.flag import Flag

__all__ = ["Flag", "SectionedCommand", "SettingsCommand", "one_line_errors"]
