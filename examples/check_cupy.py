"""Plain CuPy kernels under the race checker. They need a GPU.

warpstore check examples/check_cupy.py              # clean
warpstore check examples/check_cupy.py -- --racy    # a missing barrier, and a lost update
"""

import sys

import cupy as cp

RACY = "--racy" in sys.argv
OPTIONS = (f"-DRACY={int(RACY)}",)
BLOCKS, THREADS = 128, 256

reverse_blocks = cp.RawKernel(
    r"""
extern "C" __global__ void reverse_blocks(float* x) {
  extern __shared__ float staged[];
  float* own = x + blockIdx.x * blockDim.x + threadIdx.x;
  staged[threadIdx.x] = *own;  // RACE
  if (!RACY) __syncthreads();
  *own = staged[blockDim.x - 1 - threadIdx.x];  // RACE
}""",
    "reverse_blocks",
    OPTIONS,
)

module = cp.RawModule(
    code=r"""
__constant__ int threshold;
__device__ int above;

template <class T>
__global__ void count_above(const T* x) {
  if (x[blockIdx.x * blockDim.x + threadIdx.x] <= threshold) return;
#if RACY
  above += 1;  // RACE
#else
  atomicAdd(&above, 1);
#endif
}""",
    options=OPTIONS,
    name_expressions=["count_above<float>"],
)

values = cp.arange(BLOCKS * THREADS, dtype="float32")
x = values.copy()
reverse_blocks((BLOCKS,), (THREADS,), (x,), shared_mem=4 * THREADS)

threshold, above = (cp.ndarray(1, "int32", module.get_global(n)) for n in ("threshold", "above"))
threshold[0] = 999
module.get_function("count_above<float>")((BLOCKS,), (THREADS,), (values,))

if not RACY:
    assert cp.array_equal(x.reshape(BLOCKS, -1)[:, ::-1].ravel(), values)
    assert above[0] == len(values) - 1000
