"""The tests that use a GPU, under NVIDIA's check of every access to memory: `make memcheck`."""
