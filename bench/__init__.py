"""Benchmarks. Run `python -m bench` from the repository root, on an otherwise idle machine."""
