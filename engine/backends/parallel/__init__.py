"""Tensor parallelism below the model: a rank's share, the collectives, and a backend using both."""
