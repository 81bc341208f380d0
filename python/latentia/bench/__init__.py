"""The benchmark behind `latentia bench`. docs/benchmark.md describes its cases and its method."""
