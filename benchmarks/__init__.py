"""rollq's benchmark: `python -m benchmarks --help`. The method is in docs/performance.md."""
