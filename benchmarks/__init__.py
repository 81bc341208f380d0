"""The measurements behind the docs, and the program that draws their tables and chart: `python -m benchmarks`."""
