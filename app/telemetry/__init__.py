"""Metrics, logs and traces. None of them holds a key, a prompt or an answer."""
