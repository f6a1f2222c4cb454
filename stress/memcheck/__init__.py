"""Runs the GPU tests under compute-sanitizer's memcheck: `make memcheck`."""
