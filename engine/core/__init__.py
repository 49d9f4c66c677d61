"""The engine loop, and each step's way to the runner and back."""
