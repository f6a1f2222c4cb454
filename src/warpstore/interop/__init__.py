"""warpstore beside Numba, CuPy, Triton, PyTorch and PyTorch Geometric, all of them optional."""

__all__: list[str] = []
