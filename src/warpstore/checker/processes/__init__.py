"""Extends a check to child processes. docs/internals/checker-design.md describes the protocol."""
