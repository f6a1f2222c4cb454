"""Partitions of bytes that kernels write and that survive a crash."""
