"""Numba helpers for hot host loops."""
