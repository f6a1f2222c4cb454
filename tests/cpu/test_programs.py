"""Memory spaces, variables, calls and the functions that the host provides."""

import ctypes

import numpy as np
import pytest

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
BUILDS = pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimised", "debug"])


@BUILDS
def test_one_pointer_reaches_every_space(dev, options):
    source = """
    __constant__ int constants[3] = {10, 20, 30};
    __device__ __noinline__ int describe(const int* p) {
      return p[1] * 10 + __isGlobal(p) + 2 * __isShared(p) + 3 * __isLocal(p) + 4 * __isConstant(p);
    }
    extern "C" __global__ void spaces(int* out) {
      __shared__ int shared[2];
      int local[2] = {0, 7};
      shared[1] = 6;
      out[1] = 5;
      const int* pointers[] = {out, shared, local, constants};
      for (int i = 0; i < 4; i++) out[2 + i] = describe(pointers[i]);
    }"""
    out = dev.zeros(6, "int32")
    dev.compile(source, "spaces", options=options).launch(1, 1, out)
    assert out.numpy()[2:].tolist() == [51, 62, 73, 204]


def test_module_variables_start_initialised_and_persist(dev):
    source = """
    __device__ int table[4] = {1, 2, 3}, launches;
    __device__ int* middle = &table[2];
    __device__ const char* words[] = {"ab", "cd"};
    __constant__ double scales[] = {0.5, 4.0};
    extern "C" __global__ void read(int* out, int i) {
      out[0] = ++launches;
      out[1] = (*middle)++ + table[3];
      out[2] = words[i][1] * scales[i];
    }"""
    kernel, out = dev.compile(source, "read"), dev.zeros(3, "int32")
    kernel.launch(1, 1, out, 0)
    assert out.numpy().tolist() == [1, 3, ord("b") // 2]
    kernel.launch(1, 1, out, 1)
    assert out.numpy().tolist() == [2, 4, ord("d") * 4]


def test_narrow_and_vector_accesses(dev):
    source = """
    extern "C" __global__ void widen(const signed char* bytes, int* out) {
      char4 v = __ldg((const char4*)bytes + threadIdx.x);
      __stcs((int4*)out + threadIdx.x, make_int4(v.x, (unsigned char)v.y, v.z, v.w));
    }"""
    data = np.arange(-128, 128, dtype="int8").reshape(64, 4)
    out = dev.zeros((64, 4), "int32")
    dev.compile(source, "widen").launch(1, 64, dev.asarray(data), out)
    expected = data.astype("int32")
    expected[:, 1] %= 256
    np.testing.assert_array_equal(out.numpy(), expected)


@BUILDS
def test_recursion_function_pointers_and_structures(dev, options):
    source = """
    struct Row { char tag; long long cells[3]; };
    __device__ __noinline__ Row bump(Row row, int i) { row.cells[i] += row.tag; return row; }
    __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ int square(int n) { __syncwarp(__activemask()); return n * n; }
    __device__ int (*functions[])(int) = {fibonacci, square};
    extern "C" __global__ void calls(int* out) {
      int t = threadIdx.x;
      Row row = bump({100, {0, 1, 2}}, t % 3);
      out[t] = functions[t % 2](t) + row.cells[1];
    }"""
    out = dev.zeros(8, "int32")
    dev.compile(source, "calls", options=options).launch(1, 8, out)
    assert out.numpy().tolist() == [1, 102, 2, 10, 104, 26, 9, 150]


def test_branch_table_register_parameters_and_exit_from_a_call(dev):
    text = """
    .func (.reg .u32 result) triple(.reg .u32 x) {
      .reg .pred last;
      setp.eq.u32 last, x, 40;
      @last exit;
      mul.lo.u32 result, x, 3;
      ret;
    }
    .visible .entry pick(.param .u64 out) {
      .reg .u32 %r<3>;
      .reg .u64 %rd<2>;
      .reg .pred odd;
      mov.u32 %r0, %tid.x;
      and.b32 %r1, %r0, 3;
      table: .branchtargets zero, one, two, three;
      brx.idx %r1, table;
    zero:  mov.u32 %r1, 10; bra done;
    one:   mov.u32 %r1, 20; bra done;
    two:   { .reg .u32 %r1; mov.u32 %r1, 99; } bra done;
    three: mov.u32 %r1, 40;
    done:
      call (%r2), triple, (%r1);
      setp.eq.u32 odd, %r0, 5;
      @!odd add.u32 %r2, %r2, 1;
      ld.param.u64 %rd0, [out];
      mad.wide.u32 %rd1, %r0, 4, %rd0;
      st.u32 [%rd1], %r2;
    }"""
    out = dev.zeros(8, "int32")
    dev.load_ptx(HEADER + text, "pick").launch(1, 8, out)
    assert out.numpy().tolist() == [31, 61, 7, 0, 31, 60, 7, 0]


def test_carry_flows_between_instructions(dev):
    source = """
    extern "C" __global__ void add(unsigned* x) {
      asm("add.cc.u32 %0, %0, 1; addc.cc.u32 %1, %1, 0; addc.u32 %2, %2, 0;"
          : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]));
    }"""
    x = dev.asarray(np.array([2**32 - 1, 2**32 - 1, 7], "uint32"))
    dev.compile(source, "add").launch(1, 1, x)
    assert x.numpy().tolist() == [0, 0, 8]


def test_printf(dev, capfd):
    source = r"""
    extern "C" __global__ void say(int n) {
      printf("%d|%5u|%-4x|%lld|%c|%s|%.2s|", -n, n, 255, -(1ll << 40), 'z', "text", "text");
      printf("%.3f|%e|%g|%hd|100%%\n", 2.5f, 1e10, 0.1, (short)-3);
    }"""
    dev.compile(source, "say").launch(1, 1, 42)
    dev.synchronize()
    ctypes.CDLL(None).fflush(None)
    expected = "-42|   42|ff  |-1099511627776|z|text|te|2.500|1.000000e+10|0.1|-3|100%\n"
    assert capfd.readouterr().out == expected


def test_malloc_and_free(dev):
    source = """
    extern "C" __global__ void heap(int* out) {
      __shared__ int* rows[32];
      int t = threadIdx.x;
      rows[t] = (int*)malloc(40);
      rows[t][9] = t;
      __syncthreads();
      out[t] = rows[31 - t][9] + (malloc(1ull << 40) ? 100 : 0);
      __syncthreads();
      free(rows[t]);
    }"""
    out = dev.zeros(32, "int32")
    dev.compile(source, "heap").launch(1, 32, out)
    np.testing.assert_array_equal(out.numpy(), np.arange(32)[::-1])


def test_asynchronous_copies_fill_what_they_do_not_read_with_zeros(dev):
    source = """
    extern "C" __global__ void stage(const int* x, int* out) {
      __shared__ int4 tile[5][2];
      int t = threadIdx.x;
      unsigned to = __cvta_generic_to_shared(tile[t]);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   "cp.async.ca.shared.global [%0 + 16], [%1], 16, %2;"
                   "cp.async.commit_group; cp.async.wait_group 0;"
                   :: "r"(to), "l"(x), "r"(4 * t) : "memory");
      for (int i = 0; i < 2; i++) ((int4*)out)[2 * t + i] = tile[t][i];
    }"""
    out = dev.zeros((5, 8), "int32")
    dev.compile(source, "stage").launch(1, 5, dev.asarray(np.arange(1, 5, dtype="int32")), out)
    expected = [[1, 2, 3, 4, *range(1, t + 1), *[0] * (4 - t)] for t in range(5)]
    assert out.numpy().tolist() == expected
