"""Every kind of atomic, in each space that it can be in."""

import numpy as np
import pytest

THREADS = 192
INDEX = np.arange(THREADS)

# The C++ type, the NumPy type, the first value, what thread `t` does to `*p`, and the last value.
CASES = {
    "add": ("int", "int32", 5, "atomicAdd(p, t)", 5 + INDEX.sum()),
    "add64": ("unsigned long long", "uint64", 0, "atomicAdd(p, 1ull << 31)", THREADS << 31),
    "min": ("int", "int32", 0, "atomicMin(p, 50 - t)", 51 - THREADS),
    "min_unsigned": ("unsigned", "uint32", 70, "atomicMin(p, 50u - t)", 0),
    "max64": ("long long", "int64", -999, "atomicMax(p, -7ll - t)", -7),
    "and": ("int", "int32", -1, "atomicAnd(p, ~(1 << t % 12))", -4096),
    "or": ("int", "int32", 0, "atomicOr(p, 1 << t % 12)", 4095),
    "xor": ("int", "int32", 0, "atomicXor(p, t * t)", np.bitwise_xor.reduce(INDEX**2)),
    "inc": ("unsigned", "uint32", 99, "atomicInc(p, 9)", (THREADS - 1) % 10),
    "dec": ("unsigned", "uint32", 99, "atomicDec(p, 9)", -THREADS % 10),
    "float": ("float", "float32", 0, "atomicAdd(p, 0.5f)", THREADS / 2),
    "double": ("double", "float64", 0, "atomicAdd(p, 0.25)", THREADS / 4),
    "half": ("__half", "float16", 0, "atomicAdd(p, __half(1))", THREADS),
    "half2": ("__half2", "uint32", 0, "atomicAdd(p, __half2(1, 2))", 0x5E005A00),
    "bfloat16": ("__nv_bfloat16", "uint16", 0, "atomicAdd(p, __nv_bfloat16(1))", 0x4340),
    "cas16": ("unsigned short", "uint16", 0, "while (atomicCAS(p, t, t + 1) != t) {}", THREADS),
}


@pytest.mark.parametrize("name", CASES)
def test_in_global_shared_and_generic_memory(dev, name):
    cpp_type, dtype, first, update, last = CASES[name]
    header = {"half": "fp16", "half2": "fp16", "bfloat16": "bf16"}.get(name)
    source = f"""
    {f"#include <cuda_{header}.h>" if header else ""}
    using T = {cpp_type};
    __device__ __noinline__ void generic(T* p, int t) {{ {update}; }}
    extern "C" __global__ void update(void* cells) {{
      __shared__ T copies[2];
      T* global = (T*)cells;
      int t = threadIdx.x;
      if (t < 2) copies[t] = global[2 + t];
      __syncthreads();
      {{ T* p = global; {update}; }}
      {{ T* p = copies; {update}; }}
      generic(global + 1, t);
      generic(copies + 1, t);
      __syncthreads();
      if (t < 2) global[2 + t] = copies[t];
    }}"""
    cells = dev.asarray(np.full(4, first, dtype))
    dev.compile(source, "update").launch(1, THREADS, cells)
    assert cells.numpy().tolist() == [last] * 4


def test_exchange_loses_no_value(dev):
    source = """
    extern "C" __global__ void swap(int* x) {
      x[1 + threadIdx.x] = atomicExch(x, 1 + threadIdx.x);
    }"""
    x = dev.zeros(THREADS + 1, "int32")
    dev.compile(source, "swap").launch(1, THREADS, x)
    assert sorted(x.numpy()) == list(range(THREADS + 1))


def test_vector_add(dev):
    source = """
    extern "C" __global__ void add(float* x) { atomicAdd((float4*)x, make_float4(1, 2, 3, 4)); }"""
    x = dev.zeros(4, "float32")
    dev.compile(source, "add").launch(1, 50, x)
    assert x.numpy().tolist() == [50, 100, 150, 200]


def test_128_bit_load_store_and_compare_and_swap(dev):
    source = r"""
    using u64 = unsigned long long;
    extern "C" __global__ void step(u64* pairs) {
      u64 low, high, was_low, was_high;
      do {
        asm volatile("{ .reg .b128 v; ld.acquire.sys.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
                     : "=l"(low), "=l"(high) : "l"(pairs) : "memory");
        asm volatile("{ .reg .b128 a, b; mov.b128 a, {%3, %4}; mov.b128 b, {%5, %6};"
                     "atom.cas.b128 a, [%2], a, b; mov.b128 {%0, %1}, a; }"
                     : "=l"(was_low), "=l"(was_high)
                     : "l"(pairs), "l"(low), "l"(high), "l"(low + 1), "l"(high + 3) : "memory");
      } while (was_low != low || was_high != high);
      asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.release.sys.b128 [%0], v; }"
                   :: "l"(pairs + 2 * (low + 1)), "l"(low), "l"(high) : "memory");
    }"""
    pairs = dev.zeros((101, 2), "uint64")
    dev.compile(source, "step").launch(2, 50, pairs)
    np.testing.assert_array_equal(pairs.numpy(), np.roll(np.arange(101), 1)[:, None] * [1, 3])
