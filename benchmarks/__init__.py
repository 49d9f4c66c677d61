"""Scripts that measure Headrace. Each runs as `python -m benchmarks.NAME`."""
