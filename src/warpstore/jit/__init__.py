"""Kernels in Numba's CUDA dialect. Only `kernel` and `signature` load without numba-cuda.

Numba compiles the function. Each call on a container becomes a call to one line of generated C++,
and a generated C++ kernel calls the function. The linker inlines all three into one PTX entry.
"""
