"""Checks that reach into child processes. docs/internals/checker-model.md has the protocol."""
