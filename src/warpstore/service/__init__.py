"""The queues between kernels and the host, and the threads that serve them."""
