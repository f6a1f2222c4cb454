"""Keeping a GPU's stream busy for just as long as a test needs."""

import contextlib
import ctypes

SOURCE = """
__global__ void spin(unsigned long long flag) {
  for (long long start = clock64(); clock64() - start < 6'000'000'000;) {
    if (*reinterpret_cast<volatile int*>(flag)) return;
  }
}"""


@contextlib.contextmanager
def blocked(gpu, stream):
    """Fails if anything inside waited for the PyTorch stream, which gives up after some seconds."""
    flag = gpu._runtime.backend.allocate_host(4)
    spin = gpu.compile(SOURCE, "spin")
    spin.launch(1, 1, flag.address, stream=stream)
    try:
        yield
        assert not stream.query(), "something waited for the stream"
    finally:
        ctypes.c_int.from_address(flag.address).value = 1
        stream.synchronize()
