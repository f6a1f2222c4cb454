from support import run_script

# The CUDA driver reserves vast ranges, so the next free pages can lie gigabytes apart.
SCATTERED = """
import ctypes, numpy as np, warpstore as ws
from warpstore.backends.cpu import jit
dev = ws.device()
source = "__global__ void k(double* x) { *x = sin(*x) + 0.5; printf(\\"ran\\"); }"
dev.compile(source, "k")
jit.runtime.cache_clear()

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
def reserve(nbytes):
    return libc.mmap(None, ctypes.c_size_t(nbytes), 0, 0x4022, -1, 0)
vast = reserve(64 << 32)
while reserve(4096) > vast:  # fill the gaps above it, which would be used first
    pass
for hole in range(1, 64):
    libc.munmap(ctypes.c_size_t(vast + (hole << 32)), ctypes.c_size_t(4096))

x = dev.zeros(1, "f8")
for _ in range(4):
    dev.compile(source, "k").launch(1, 1, x)
print(x.numpy()[0] > 1)
"""


def test_code_links_in_a_scattered_address_space(cpu):
    done = run_script(SCATTERED, cpu)
    assert done.stdout == "ran" * 4 + "True\n", done.stderr
