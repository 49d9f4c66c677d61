"""The command line of `headrace serve`: our own flags, and those that vLLM's users bring."""

from headrace.app.flags.command import SectionedCommand, SettingsCommand
from headrace.app.flags.declared import signature, to_settings

__all__ = ["SectionedCommand", "SettingsCommand", "signature", "to_settings"]
