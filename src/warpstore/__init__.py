"""GPU kernels that index files larger than GPU memory."""
