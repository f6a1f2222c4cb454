"""Finds out-of-bounds accesses and uninitialised reads, independently of the race hooks."""
