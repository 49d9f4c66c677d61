"""OpenAI's Responses API, as a translation onto the chat path."""

from headrace.app.openai.responses.routes import router

__all__ = ["router"]
