"""Benchmarks and experiments. See docs/benchmarks.md."""
