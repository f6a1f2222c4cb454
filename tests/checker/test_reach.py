"""Accesses that must not be assumed disjoint, and kernels that instrumenting must not break."""

import numpy as np
import pytest
from checking import Case, assert_clean

import warpstore as ws
from warpstore.backends.cuda.assembler import assemble
from warpstore.checker import variants
from warpstore.ptx.printer import render
from warpstore.runtime.kernel import loaded
from warpstore.runtime.loaded_kernel import LoadedKernel

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def assembled_for_a_gpu(monkeypatch):
    """The CPU device takes some PTX that NVIDIA's assembler does not."""
    load = LoadedKernel.variant

    def assembling(kernel, module):
        assemble(render(module), 90)
        return load(kernel, module)

    monkeypatch.setattr(LoadedKernel, "variant", assembling)


def test_arguments_that_share_an_allocation(dev):
    body = "out[T] = in[T ^ 32];  // RACE\n"
    case = Case(dev, body, parameters="const int* in, int* out")
    first, second = dev.zeros(64, "int32"), dev.zeros(64, "int32")
    with ws.check(raises=False) as separate:
        case.kernel.launch(1, 64, first, second)
    with ws.check(raises=False) as same:
        case.kernel.launch(1, 64, first, first)
    assert_clean(separate)
    assert case.only(same, "unsynchronized").count == 64


def test_a_pointer_from_memory_or_from_a_difference(dev):
    body = """
    const int* found = keys + (fixed ? T : T ^ 32);
    values[T] = T; KEEP;  // RACE
    out[T] = table[1][found - table[0]];  // RACE
    """
    parameters = "const int* keys, int* values, const int* const* table, int* out, int fixed"
    case = Case(dev, body, parameters=parameters)
    keys, values, out = (dev.zeros(64, "int32") for _ in range(3))
    table = dev.asarray(np.array([keys._memory.address, values._memory.address], "uint64"))
    with ws.check(raises=False) as report:
        case.kernel.launch(1, 64, keys, values, table, out, 0)
    assert case.only(report, "unsynchronized").buffer == "argument 2"


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimised", "debug"])
def test_generic_pointers_through_calls(dev, options):
    before = """
    __device__ __noinline__ int sum(int* cells, int depth) {
      return depth ? sum(cells, depth - 1) + 1 : atomicAdd(cells, 0);  // RACE
    }"""
    body = """
    __shared__ int cells[64];
    int own[2] = {};
    int* chosen = B ? cells : data;
    chosen[T] = 1;  // RACE
    if (fixed) __syncthreads();
    data[64 + B * 64 + T] = sum(chosen + (T ^ 32), 2) + own[T % 2];"""
    case = Case(dev, body, before=before, options=options)
    case.races_until_fixed(2, 64, "unsynchronized")
    assert case.data.numpy()[64:192].tolist() == [3] * 128


def test_a_variable_keeps_its_value_and_gives_its_name(dev):
    source = 'struct { int a, b; } __device__ both; extern "C" __global__ void k() { both.b = 7; }'
    kernel = dev.compile(source, "k")
    with ws.check(raises=False) as report:
        kernel.launch(2, 1)
    assert [(each.buffer, each.offset) for each in report.findings] == [("both", 4)]
    seen = np.zeros(2, "int32")
    dev._runtime.backend.download(
        seen.ctypes.data, loaded(kernel).variables.spans["both"].address, 8, 0
    )
    assert seen.tolist() == [0, 7]


def test_a_report_places_both_accesses(dev):
    before = """
    __device__ void put(short* cells, int at) {
      cells[at] = at;  // RACE
    }"""
    body = """
    __shared__ short cells[64];
    bool chosen = blockIdx.x == 1 && blockIdx.y == 2;
    cells[8 * threadIdx.y + T] = 0; __syncthreads();
    if (chosen && T == 3 && threadIdx.y == 5) put(cells, 21);
    KEEP;
    if (chosen && T == 1 && threadIdx.y == 0) *data = cells[21 + fixed];  // RACE
    """
    case = Case(dev, body, before=before)
    found = case.races_until_fixed((2, 3), (8, 8), "unsynchronized")
    assert (found.space, found.buffer, found.offset, found.count) == ("shared", "cells", 42, 1)
    read, write = sorted(found.accesses, key=lambda each: each.op)
    assert (write.op, write.block, write.thread) == ("write", (1, 2, 0), (3, 5, 0))
    assert (read.op, read.block, read.thread) == ("read", (1, 2, 0), (1, 0, 0))
    assert [each.source[:9] for each in write.frames] == ["cells[at]", "if (chose"]


def test_a_copy_that_the_compiler_generated_has_a_line(dev):
    body = """
    struct Big { int words[200]; }* all = reinterpret_cast<Big*>(data);
    all[fixed ? B : 0] = all[4];  // RACE
    """
    Case(dev, body).races_until_fixed(2, 1, "unsynchronized")


def test_a_coarser_granularity_joins_neighbours(dev):
    case = Case(dev, "reinterpret_cast<char*>(data)[T] = 1;  // RACE\n")
    assert_clean(case.run(1, 4))
    case.only(case.run(1, 4, granularity=4), "missing-warp-sync")


@pytest.mark.parametrize("nbytes", [4096, 200 << 10])
def test_dynamic_shared_memory_keeps_its_size(dev, nbytes):
    """The larger leaves no room for its cells."""
    body = """
    extern __shared__ int cells[];
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    int* last = cells + bytes / 4 - 1024;
    last[T] = bytes;  // RACE
    if (fixed) __syncthreads();
    data[B * 1024 + T] = last[T ^ 512];  // RACE
    """
    case = Case(dev, body)
    found = case.races_until_fixed(2, 1024, "unsynchronized", shared=nbytes)
    assert (found.buffer, found.offset >= nbytes - 4096) == ("cells", True)
    assert set(case.data.numpy()[:2048]) == {nbytes}


@pytest.mark.parametrize("max_inlined", [0, 1000])
def test_barriers_hold_lanes_that_diverged_in_the_checks(dev, monkeypatch, max_inlined):
    """Four lanes queue for each word of the input."""
    monkeypatch.setattr(variants, "MAX_INLINED", max_inlined)
    monkeypatch.setattr(variants, "MAX_INLINED_ON_CPU", max_inlined)
    body = """
    __shared__ int bins[256];
    bins[T] = 0;
    __syncthreads();
    atomicAdd(&bins[reinterpret_cast<unsigned char*>(data + 256)[B * 256 + T] + T], 1);
    __syncthreads();
    atomicAdd(data + T, __shfl_xor_sync(~0u, bins[255 - T], 1));
    __threadfence();
    if (atomicAdd(data + 255, 0) < 0) data[300] = 1;"""
    blocks = 8 if dev.name == "cpu" else 1024
    case = Case(dev, body)
    assert_clean(case.run(blocks, 256, words=256 + 64 * blocks))
    assert set(case.data.numpy()[:256]) == {blocks}


def test_matrix_instructions_pass_through_on_a_gpu(dev):
    if dev.name == "cpu":
        pytest.skip("the CPU device has no tensor cores")
    body = r"""
    __shared__ __align__(16) unsigned tile[128];
    for (int at = T; at < 128; at += 32) tile[at] = 0x3c003c00;  // RACE
    if (fixed) __syncwarp();
    unsigned a, b, at = __cvta_generic_to_shared(tile + T % 16 * 4);
    float c[4] = {};
    #define LOAD "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
    asm volatile(LOAD : "=r"(a), "=r"(b) : "r"(at) : "memory");  // RACE
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5},"
                 "{%4}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a), "r"(b));
    data[T] = c[0] + c[1] + c[2] + c[3];"""
    case = Case(dev, body)
    case.races_until_fixed(1, 32, "missing-warp-sync")
    assert set(case.data.numpy()[:32]) == {32}
