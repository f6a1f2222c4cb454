"""Request channels and ring buffers from kernels to the host, and the threads that serve them."""
