"""Graph kernels and their launches. Edges are an Array or a Buffer, and vertices count from 0."""
