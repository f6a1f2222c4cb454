"""Durable logs: partitions of bytes on a device, backed by a write-ahead log file."""
