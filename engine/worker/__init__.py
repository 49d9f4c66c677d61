"""Runs steps on the model, in the worker thread."""
