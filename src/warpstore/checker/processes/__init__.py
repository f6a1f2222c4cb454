"""Extends a check to child processes. docs/internals/checker-model.md describes the protocol."""
