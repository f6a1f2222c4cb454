"""Installs warpstore with real releases of PyTorch, and tests the two together: `make installs`."""
