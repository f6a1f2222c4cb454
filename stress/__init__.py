"""Stress tests, too long or too large for the test suite. See docs/internals/testing.md."""
