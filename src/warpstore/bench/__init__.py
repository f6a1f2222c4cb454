"""Benchmarks. Each checks its results, and runs its peer in the same run."""
