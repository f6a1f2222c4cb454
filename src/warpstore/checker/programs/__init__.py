"""Runs whole CUDA programs on a Device, through a stand-in for the CUDA runtime library."""
