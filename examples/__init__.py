"""Scripts to run. The benchmarks import from them."""
