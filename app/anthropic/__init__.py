"""Anthropic's Messages API, as a translation onto the chat path."""

from headrace.app.anthropic.routes import router

__all__ = ["router"]
