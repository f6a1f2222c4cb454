"""Devices, buffers and kernels, over a `cuda` and a `cpu` backend."""
