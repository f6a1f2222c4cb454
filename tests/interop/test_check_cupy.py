import numpy as np
import pytest
from checking import assert_clean
from foreign import assert_races_at, assert_unchecked, marked_in, needs_gpu_and

import warpstore as ws

needs_gpu_and("cupy")
import cupy as cp  # noqa: E402

SHIFT = """
extern "C" __global__ void shift(int* x, int step) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  x[i] = x[i + step] + 1;  // RACE
}"""


def run(kernel, step, **options):
    x = cp.zeros(512, "int32")
    with ws.check(raises=False, **options) as report:
        kernel((2,), (128,), (x, step))
    assert step or x.tolist() == [1] * 256 + [0] * 256
    return report


@pytest.mark.parametrize("backend", ["nvrtc", "nvcc"])
def test_a_kernel_that_ran_before_the_check_has_the_lines_of_its_string(backend):
    kernel = cp.RawKernel(SHIFT, "shift", backend=backend)
    kernel((1,), (1,), (cp.zeros(1, "int32"), 0))
    assert_clean(run(kernel, 0))
    assert_races_at(run(kernel, 64), marked_in(__file__))
    assert run(kernel, 0, kernels="other").launches == 0


def test_a_source_that_is_in_no_file_goes_by_its_kernel():
    report = run(cp.RawKernel(SHIFT.replace("shift", "slide"), "slide"), 64)
    assert_races_at(report, {("slide.cu", 4)})
    assert report.findings[0].accesses[0].source.startswith("x[i] = x[i + step]")


def test_a_ptx_file_is_checked_and_a_cubin_runs_unchecked(tmp_path):
    from cupy.cuda.compiler import compile_using_nvcc

    kernels = {}
    for kind in ("ptx", "cubin"):
        (tmp_path / kind).write_bytes(compile_using_nvcc(SHIFT, code_type=kind))
        kernels[kind] = cp.RawModule(path=str(tmp_path / kind)).get_function("shift")
    assert_clean(run(kernels["ptx"], 0))
    assert run(kernels["ptx"], 64).findings
    assert_unchecked(run(kernels["cubin"], 0), "is not PTX")


def test_every_kind_of_argument_arrives():
    source = """
    #include <cuComplex.h>
    struct Pair { short a; double b; };
    extern "C" __global__ void gather(double* out, const float* view, int* none, char small,
                                      float single, bool flag, cuDoubleComplex z, Pair pair,
                                      CArray<float, 2> matrix) {
      double all[] = {view[1], double(!none), double(small), single, double(flag), cuCimag(z),
                      pair.a + pair.b, double(matrix.shape()[1])};
      out[threadIdx.x] = all[threadIdx.x];
    }"""
    kernel = cp.RawKernel(source, "gather", translate_cucomplex=True)
    out, x = cp.zeros(8), cp.arange(12, dtype="float32")
    pair = np.array([(2, 0.5)], np.dtype([("a", "i2"), ("b", "f8")], align=True))
    arguments = out.data, x[4:], None, np.int8(3), np.float32(1.5), True, 9j, pair, x.reshape(2, 6)
    with ws.check() as report:
        kernel(grid=(1,), block=(8,), args=arguments)
    assert_clean(report)
    assert out.tolist() == [5, 1, 3, 1.5, 1, 9, 2.5, 6]


def test_checked_and_unchecked_launches_share_the_modules_variables():
    module = cp.RawModule(
        code="""
        __constant__ int step = 1;
        __device__ int total = 100;
        __managed__ int calls;
        extern "C" __global__ void bump(int* out) {
          static int own;
          *out = (total += step) + 1000 * ++own + 10000 * ++calls;
        }"""
    )
    step, total = (cp.ndarray(1, "int32", module.get_global(each)) for each in ("step", "total"))
    bump, out = module.get_function("bump"), cp.zeros(1, "int32")
    bump((1,), (1,), (out,))
    step[0] = 20
    with ws.check() as report:
        bump((1,), (1,), (out,))
    assert_clean(report)
    assert (total[0], out[0]) == (121, 22121)
    bump((1,), (1,), (out,))
    assert out[0] == 33141


def test_a_grid_barrier_orders_accesses():
    source = """
    #include <cooperative_groups.h>
    extern "C" __global__ void mirror(int* x, int* out) {
      auto grid = cooperative_groups::this_grid();
      x[grid.thread_rank()] = grid.thread_rank();
      grid.sync();
      out[grid.thread_rank()] = x[grid.size() - 1 - grid.thread_rank()];
    }"""
    x, out = cp.zeros((2, 512), "int32")
    with ws.check() as report:
        cp.RawKernel(source, "mirror", enable_cooperative_groups=True)((4,), (128,), (x, out))
    assert_clean(report)
    assert out.tolist() == list(range(512))[::-1]


def test_a_launch_follows_the_work_on_the_current_stream():
    source = """extern "C" __global__ void slow(int* x) {
      for (int i = 0; i < 200; ++i) __nanosleep(1000000);
      *x = 5;
    }"""
    slow, shift = cp.RawKernel(source, "slow"), cp.RawKernel(SHIFT, "shift")
    with cp.cuda.Stream(non_blocking=True), ws.check(kernels="shift") as report:
        shift((1,), (1,), (x := cp.zeros(1, "int32"), 0))
        slow((1,), (1,), (x,))
        shift((1,), (1,), (x, 0))
        assert x[0] == 6
    assert report.launches == 2


def test_a_launch_that_is_captured_is_a_gap():
    kernel, x = cp.RawKernel(SHIFT, "shift"), cp.zeros(32, "int32")
    kernel((1,), (32,), (x, 0))
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream, ws.check(raises=False) as report:
        stream.begin_capture()
        kernel((1,), (32,), (x, 0))
        stream.end_capture().launch()
        assert x.tolist() == [2] * 32
    assert_unchecked(report, "captured into a CUDA graph")


@pytest.mark.parametrize(("grid", "block"), [((1,), (2048,)), ((1, 70000), (1,))])
def test_cupy_still_refuses_a_bad_launch(grid, block):
    with ws.check(raises=False) as report, pytest.raises(cp.cuda.driver.CUDADriverError):
        cp.RawKernel(SHIFT, "shift")(grid, block, (cp.zeros(2048, "int32"), 0))
    assert not report.complete


def test_a_containers_view_is_checked_by_element(tmp_path):
    source = """#include <warpstore.cuh>
    extern "C" __global__ void fill(ws::Array<int> y, int n) { y.store(threadIdx.x % n, 7); }"""
    fill = cp.RawKernel(source, "fill", (f"-I{ws.include_dir()}", "-std=c++17"))
    with ws.Cache("1MiB") as cache, cache.create(tmp_path / "y.npy", 64, "int32") as y:
        with ws.check() as report, y.view() as view:
            fill((1,), (64,), (view, 64))
        assert_clean(report)
        assert y[:].numpy().tolist() == [7] * 64
        with ws.check(raises=False) as report, y.view() as view:
            fill((1,), (64,), (view, 32))
    (race,) = report.findings
    assert (race.buffer, race.accesses[0].file) == ("argument 1", __file__)


def test_kernels_that_can_race_and_cannot_be_checked_are_gaps():
    from cupyx import jit

    @jit.rawkernel()
    def first(x):
        x[0] = 1

    x = cp.arange(8, dtype="int32")
    plain = cp.ElementwiseKernel("int32 x", "int32 y", "y = x", "plain")
    scatter = cp.ElementwiseKernel("int32 x", "raw int32 y", "y[x] = i", "scatter")
    with ws.check(raises=False) as report:
        plain(x[x].cumsum(dtype="int32"))
        scatter(x, cp.empty_like(x))
        first[1, 1](x)
    assert [gap.split()[3] for gap in report.gaps] == ["scatter", "first"]


def test_an_array_ends_before_its_block_of_the_pool_does():
    source = 'extern "C" __global__ void k(int* p, int at) { p[at + int(threadIdx.x)] = 1; }'
    kernel, array = cp.RawKernel(source, "k"), cp.zeros(100, "int32")
    with ws.check(raises=False) as report:
        kernel((1,), (100,), (array[10:20], cp.int32(-10)))
        assert not report.findings, str(report)
        kernel((1,), (101,), (array, cp.int32(0)))
    assert [(e.kind, e.severity, e.offset) for e in report.findings] == [
        ("out-of-bounds", "error", 400)
    ]
