"""Writes one word past a Buffer, to show that the sanitizer is attached and reports errors."""

import warpstore as ws

if __name__ == "__main__":
    device = ws.device()
    kernel = device.compile("__global__ void overrun(int* x) { x[threadIdx.x] = 1; }", "overrun")
    kernel.launch(1, 101, device.zeros(100, "int32"))
    device.synchronize()
