"""The kernels and their launches. Edges come as an Array or a Buffer, and vertices count from 0."""
