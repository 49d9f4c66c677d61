"""OpenAI's Responses API, as a translation onto the chat path."""

from app.openai.responses.routes import router

__all__ = ["router"]
