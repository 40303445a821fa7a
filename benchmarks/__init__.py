"""The benchmarks, and the page that is made from their results. See `python -m benchmarks --help`."""
