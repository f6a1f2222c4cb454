"""Runs every part at once, from several threads, for minutes: `make soak`."""
