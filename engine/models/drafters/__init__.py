"""Ways to guess the next few tokens, which the served model, the target, then checks."""
