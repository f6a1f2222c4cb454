"""Queues, devices, buffers, kernels and their errors, over the `cuda` and `cpu` backends."""
