"""Writes one word past a Buffer. If the sanitizer misses that, its silence means nothing."""

import warpstore as ws

if __name__ == "__main__":
    device = ws.device()
    kernel = device.compile("__global__ void overrun(int* x) { x[threadIdx.x] = 1; }", "overrun")
    kernel.launch(1, 101, device.zeros(100, "int32"))
    device.synchronize()
