"""CUDA C++ to PTX and machine code: NVRTC, linking and the disk cache."""
