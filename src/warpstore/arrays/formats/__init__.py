"""Readers and writers of the headers of array files."""
