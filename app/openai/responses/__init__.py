"""OpenAI's Responses API, as a translation onto the chat path."""

from headrace.app.openai.responses.conversation_routes import router as conversation_router
from headrace.app.openai.responses.routes import router

__all__ = ["conversation_router", "router"]
