"""OpenAI's files and batches, and `headrace run-batch`."""
