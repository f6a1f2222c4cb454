"""Runs each part at the size of its benchmark, and at ten times that: `make scale`."""
