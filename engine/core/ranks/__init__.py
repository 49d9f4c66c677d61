"""Tensor parallelism above the model: rank 0 starts the others, and hands them every step."""
