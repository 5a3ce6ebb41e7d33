"""Benchmarks of a real skyweb. `python -m benchmarks --help` lists them."""
