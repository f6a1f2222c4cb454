"""File I/O: data files, their locks and checksums, and the native reads, writes and syncs."""
