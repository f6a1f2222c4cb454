"""Benchmarks. Each verifies its results, and measures a baseline, its "peer", in the same run."""
