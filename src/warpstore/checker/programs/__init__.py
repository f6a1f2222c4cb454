"""Whole CUDA programs, run on a Device through a stand-in for the CUDA runtime library."""
