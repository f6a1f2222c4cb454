import numpy as np
import pytest
from checking import assert_clean
from foreign import assert_races_at, assert_unchecked, marked

import warpstore as ws
from warpstore.compiler import numba_cuda

pytest.importorskip("numba_cuda")
cuda = numba_cuda.load()
pytestmark = [
    pytest.mark.usefixtures("numba_device"),
    pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)"),
]


def shift(x, step):
    i = cuda.grid(1)
    if i + step < len(x):
        x[i] = x[i + step] + 1  # RACE


@pytest.mark.parametrize("launched_before", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"lineinfo": True}, marks=pytest.mark.slow),
        pytest.param({"debug": True, "opt": False}, marks=pytest.mark.slow),
    ],
)
def test_a_race_has_python_lines_however_the_kernel_was_compiled(options, launched_before):
    kernel, x = cuda.jit(**options)(shift), np.zeros(256, "int32")
    if launched_before:
        kernel[2, 128](x, 0)
    with ws.check() as report:
        kernel[2, 128](x, 0)
    assert_clean(report)
    assert (x == 1 + launched_before).all()
    with ws.check(raises=False) as report:
        kernel.forall(256)(x, 64)
    assert_races_at(report, marked(shift))
    assert report.findings[0].buffer == "x"


def test_a_kernel_from_the_disk_cache_has_lines(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda.config, "CACHE_DIR", str(tmp_path))
    cuda.jit(cache=True)(shift)[2, 128](x := np.zeros(256, "int32"), 0)
    with ws.check(raises=False) as report:
        (kernel := cuda.jit(cache=True)(shift))[2, 128](x, 64)
    assert sum(kernel.stats.cache_hits.values()) == 1
    assert_races_at(report, marked(shift))


def test_every_kind_of_argument_arrives():
    @cuda.jit
    def gather(out, grid, pair, record, small, half, flag, wave):
        out[0], out[1], out[2] = grid[1, 2], pair[0][3] + pair[1], record.weight
        out[3], out[4], out[5], out[6] = small, half, flag, wave.imag
        record.count += 1

    out, grid = np.zeros(7), cuda.to_device(np.arange(24.0).reshape(4, 6))[::2, 1::2]
    records = np.rec.array([(5, 2.5)], np.dtype([("count", "i4"), ("weight", "f8")], align=True))
    scalars = np.int8(-3), np.float16(0.5), True, np.complex64(1 + 9j)
    with ws.check() as report:
        gather[1, 1](out, grid, (np.arange(4), 0.25), records[0], *scalars)
    assert_clean(report)
    assert (list(out), records[0].count) == ([17, 3.25, 2.5, -3, 0.5, 1, 9], 6)


def test_views_race_only_where_they_overlap():
    @cuda.jit
    def copy(target, source):
        target[cuda.grid(1)] = source[cuda.grid(1)]  # RACE

    x = cuda.to_device(np.arange(256))
    with ws.check() as report:
        copy[1, 128, cuda.stream()](x[::2], x[1::2])
    assert_clean(report)
    assert list(x.copy_to_host()) == [each | 1 for each in range(256)]
    with ws.check(raises=False) as report:
        copy[1, 128](x[64:], x)
    assert_races_at(report, marked(copy.py_func))


@pytest.mark.slow
def test_a_grid_barrier_orders_accesses():
    @cuda.jit
    def mirror(x, out, waits):
        i = cuda.grid(1)
        x[i] = i  # RACE
        if waits:
            cuda.cg.this_grid().sync()
        out[i] = x[len(x) - 1 - i]  # RACE

    x, out = np.zeros((2, 512), "int32")
    with ws.check() as report:
        mirror[4, 128](x, out, True)
    assert_clean(report)
    assert list(out) == list(range(512))[::-1]
    with ws.check(raises=False) as report:
        mirror[4, 128](x, out, False)
    assert_races_at(report, marked(mirror.py_func))


def test_half_precision_links_its_shims():
    @cuda.jit
    def square(x):
        x[cuda.grid(1)] *= x[cuda.grid(1)]

    with ws.check() as report:
        square[1, 32](x := np.arange(32, dtype="float16"))
    assert_clean(report)
    assert list(x) == [each**2 for each in range(32)]


def test_a_race_in_a_linked_file_has_its_line(tmp_path):
    source = tmp_path / "bump.cu"
    source.write_text(
        '__device__ int calls;\nextern "C" __device__ int bump(int* result) {\n'
        "  *result = ++calls;\n  return 0;\n}"
    )
    bump = cuda.declare_device("bump", "int32()", link=str(source))

    @cuda.jit
    def call(out):
        out[cuda.grid(1)] = bump()

    call[1, 1](out := np.zeros(64, "int32"))
    with ws.check(raises=False) as report:
        call[1, 1](out)
        assert out[0] == 2
        call[1, 64](out)
    assert_races_at(report, {(str(source), 3)})


@pytest.mark.slow
def test_a_linked_c_function_may_return_nothing():
    source = cuda.CUSource('extern "C" __device__ void put(int* x) { *x = 42; }')
    signature = cuda.types.void(cuda.types.CPointer(cuda.types.int32))
    put = cuda.declare_device("put", signature, link=source, abi="c")

    @cuda.jit(signature)
    def call(pointer):
        put(pointer)

    x = cuda.device_array(1, "int32")
    with ws.check() as report:
        call[1, 1](x.device_ctypes_pointer.value)
    assert_clean(report)
    assert x[0] == 42


def test_a_debug_kernel_still_raises():
    @cuda.jit(debug=True, opt=False)
    def refuse(x):
        if cuda.grid(1) == 5:
            raise ValueError("five")
        x[cuda.grid(1)] = 1

    with ws.check() as report, pytest.raises(ValueError, match=r"tid=\[0, 0, 5\].*five"):
        refuse[1, 32](np.zeros(32))
    assert_clean(report)


def test_a_kernel_that_links_no_source_runs_unchecked_on_a_gpu(dev):
    from numba.cuda.cudadrv import nvrtc

    code = 'extern "C" __device__ int seven(int* result) { *result = 7; return 0; }'
    unit, _ = nvrtc.compile(code, "seven.cu", cuda.get_current_device().compute_capability, True)
    seven = cuda.declare_device("seven", "int32()", link=cuda.LTOIR(unit.code, "seven.ltoir"))

    @cuda.jit
    def call(out):
        out[0] += seven()

    if dev.name == "cpu":
        with pytest.raises(ws.DeviceError, match=r"call cannot run .* links seven.ltoir"):
            call[1, 1](np.zeros(1))
        return
    with ws.check(raises=False) as report:
        call[1, 1](out := np.zeros(1))
    assert_unchecked(report, "seven.ltoir, which is not source or PTX")
    assert out[0] == 7


def test_numbas_own_kernels_are_left_alone():
    x = cuda.to_device(np.zeros(100))
    with pytest.warns(RuntimeWarning, match="nothing was launched"), ws.check() as report:
        x[:] = 3
    assert (report.launches, len(report.gaps), x[99]) == (0, 1, 3)
