"""The one chat path under /v1/chat/completions, /v1/responses and /v1/messages."""
