"""The `cuda` and `cpu` backends, behind one protocol."""
