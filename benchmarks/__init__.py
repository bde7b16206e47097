"""Scripts to run from the repository root as `python -m benchmarks.speed.NAME` or `benchmarks.accuracy.NAME`."""
