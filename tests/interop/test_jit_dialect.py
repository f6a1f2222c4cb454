"""Numba's dialect under `ws.jit`, and what a launch takes."""

import functools
import math
import sys

import ml_dtypes
import numpy as np
import pytest

import warpstore as ws
from warpstore.compiler import numba_cuda

cuda = numba_cuda.load()


@ws.jit
def scale(x, out, factor=2):
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        out[i] = x[i] * factor


@cuda.jit(device=True)
def squared(value):
    return value * value


@ws.jit
def hypotenuse(a, b):
    return math.sqrt(squared(a) + squared(b))


def test_both_forms_of_launch_and_a_compilation_for_each_set_of_types(dev):
    x, out = dev.asarray(np.arange(100, dtype="float32")), dev.zeros(100, "float32")
    assert isinstance(scale, ws.Kernel)
    scale[2, 32](x, out)
    assert (out.numpy() == 2 * np.arange(100)).all()
    scale.launch(1, 8, x, out, 0.5)
    assert (out.numpy() == np.arange(100) / 2).all()
    forms = len(scale._forms)
    scale[3, 7, None, 0](x, out, 3)
    assert (out.numpy() == 3 * np.arange(100)).all()
    assert len(scale._forms) == forms


def test_shared_arrays_barriers_atomics_and_helpers(dev):
    @ws.jit
    def lengths(points, out, total):
        fixed, dynamic = cuda.shared.array(64, np.float64), cuda.shared.array(0, np.int32)
        row, t = cuda.blockIdx.x, cuda.threadIdx.x
        fixed[t], dynamic[t] = hypotenuse(points[row, t, 0], points[row, t, 1]), t
        cuda.syncthreads()
        out[row, t] = fixed[63 - t]
        cuda.atomic.add(total, 0, cuda.shfl_xor_sync(0xFFFFFFFF, dynamic[63 - t], 1))

    points = np.random.default_rng(0).random((3, 64, 2))
    out, total = dev.zeros((3, 64), "float64"), dev.zeros(1, "int32")
    with ws.check() as report:
        lengths[3, 64, None, 256](dev.asarray(points), out, total)
    assert (report.launches, report.complete) == (1, True)
    assert np.allclose(out.numpy(), np.hypot(*points.T).T[:, ::-1])
    assert total.numpy()[0] == 3 * sum(range(64))


def test_scalars_keep_their_types(dev):
    @ws.jit
    def keep(out, wide, small, flag, huge, z, half, single):
        out[0], out[1], out[2], out[3] = small, flag, z.imag, single[()]
        out[4] = np.float32(half)
        wide[0] = huge

    out, wide = dev.zeros(5, "float64"), dev.zeros(1, "uint64")
    single = dev.asarray(np.array(7, "int16"))
    keep[1, 1](out, wide, np.int8(-3), True, 2**64 - 1, 1 + 2j, np.float16(1.5), single)
    assert (out.numpy().tolist(), wide.numpy()[0]) == ([-3, 1, 2, 7, 1.5], 2**64 - 1)


def test_half_floats_in_buffers_and_arrays(cache, path, dev):
    @ws.jit
    def add(y, z, halves, out):
        i = cuda.grid(1)
        y.atomic_add(i % 2, halves[i] + halves[i])
        z[i] = 0.5 * i
        out[i] = z[i]

    y = cache.create(path, 2, "float16")
    np.zeros(8, ml_dtypes.bfloat16).tofile(raw := path.with_suffix(".bin"))
    z, out = cache.open(raw, dtype="bfloat16", mode="r+"), dev.zeros(8, "float32")
    add[1, 8](y, z, dev.asarray(np.arange(8, dtype="float16")), out)
    assert y[:].numpy().tolist() == [24, 32]
    assert z[:].numpy().tolist() == out.numpy().tolist() == [0.5 * i for i in range(8)]


def test_a_grid_sync_makes_the_launch_cooperative(dev):
    @ws.jit
    def reverse(data):
        i = cuda.grid(1)
        mine = data[len(data) - 1 - i]
        cuda.cg.this_grid().sync()
        data[i] = mine

    data = dev.asarray(np.arange(128))
    with ws.check():
        reverse[4, 32](data)
    assert (data.numpy() == np.arange(128)[::-1]).all()


def test_declared_cpp_is_linked(dev):
    source = 'extern "C" __device__ int twice(int* out, int v) { *out = 2 * v; return 0; }'
    twice = cuda.declare_device("twice", "int32(int32)", link=cuda.CUSource(source))

    @ws.jit
    def call(out):
        out.reshape(2, 2)[1, 0] = twice(21)

    call[1, 1](out := dev.zeros(4, "int32"))
    assert out.numpy().tolist() == [0, 0, 42, 0]


def test_an_exception_reaches_python_and_stops_writes(cache, path):
    @ws.jit
    def positive(value):
        if value < 0:
            raise ValueError("negative")
        return value

    @ws.jit
    def fill(y, value):
        if value == 7:
            raise AssertionError
        y[0] = positive(value)

    y = cache.create(path, 1, "int64")
    for value, text, line in (-1, r"ValueError\('negative'\)", 3), (7, r"AssertionError\(\)", 9):
        fill[1, 1](y, value)
        place = f"{__file__}:{positive.__wrapped__.__code__.co_firstlineno + line}"
        with pytest.raises(ws.KernelError, match=f"fill raised {text} at {place} .*thread"):
            y.flush()
    assert y[0].numpy() == 0
    fill[1, 1](y, 5)
    assert y[0].numpy() == 5


def test_the_checker_gives_python_lines(cache, path, dev):
    @ws.jit
    def peek(y, i):
        return y[i]

    @ws.jit
    def shift(y, out):
        i = cuda.grid(1)
        out[0] = peek(y, i + 1)
        y[i + 128] = 1
        y[i] = 2

    with ws.check(raises=False) as report:
        shift[2, 32](cache.create(path, 256, "int32"), dev.zeros(1, "int32"))
    assert report.complete
    assert {frozenset(a.source for a in each.accesses) for each in report.findings} == {
        frozenset(["out[0] = peek(y, i + 1)"]),
        frozenset(["return y[i]", "y[i] = 2"]),
    }
    accesses = [access for each in report.findings for access in each.accesses]
    assert {each.file for each in accesses} == {__file__}
    assert all(frame.source for each in accesses for frame in each.frames)


def test_the_seed_is_that_of_the_arguments_device(cpu):
    @ws.jit
    def arrive(order):
        order[1 + cuda.atomic.add(order, 0, 1)] = cuda.grid(1)

    def order(seed):
        arrive[2, 32](out := ws.device("cpu", seed=seed).zeros(65, "int32"))
        return out.numpy().tolist()

    assert order(1) == order(1) != order(2)


def test_the_cpu_device_names_the_python_line_of_an_out_of_bounds_access(cpu):
    line = scale.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(ws.KernelError, match=f"(?s)out-of-bounds.*test_jit_dialect.py:{line}"):
        scale[1, 32](cpu.zeros(32, "float32"), cpu.zeros(31, "float32"))


def test_tensors_go_in_with_no_copy(dev):
    torch = pytest.importorskip("torch")
    x = torch.arange(6, dtype=torch.float32, device=dev.name)
    scale[1, 4](dev.asarray(x), out := torch.zeros_like(x))
    assert out.tolist() == [0, 2, 4, 6, 8, 10]
    with pytest.raises(ValueError, match=r"argument 2 of scale: .*strided"):
        scale[1, 4](dev.asarray(x[:3]), out[::2])


def test_bad_launches_are_refused(dev):
    x = dev.zeros(4, "float32")
    for error, message, launch in [
        (TypeError, "takes 3 arguments, not 1", lambda: scale[1, 1](x)),
        (TypeError, "takes 3 arguments, not 4", lambda: scale[1, 1](x, x, 1, 1)),
        (
            TypeError,
            "argument 3 of scale: .* not a value of type str",
            lambda: scale[1, 1](x, x, ""),
        ),
        (ValueError, "argument 3 of scale: .*64 bits", lambda: scale[1, 1](x, x, 2**64)),
        (TypeError, r"scale\[grid, block\]", lambda: scale(x, x)),
        (TypeError, r"kernel\[grid, block\]", lambda: scale[1]),
        (ValueError, "a grid must be", lambda: scale[0, 1](x, x)),
        (TypeError, "plain function", lambda: ws.jit("void(int32)")),
        (TypeError, r"\*rest is not", lambda: ws.jit(lambda *rest: None)),
    ]:
        with pytest.raises(error, match=message):
            launch()


def test_a_function_that_cannot_be_a_kernel_says_why_and_where(dev):
    @ws.jit
    def opens(out):
        out[0] = open("file")  # noqa: SIM115, PTH123

    with pytest.raises(ws.CompileError, match=r'(?s)opens did not.*open.*out\[0\] = open\("file'):
        opens[1, 1](dev.zeros(1, "int32"))
    with pytest.raises(ws.CompileError, match="a kernel returns nothing"):
        hypotenuse[1, 1](3.0, 4.0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ValueError(out[0])", "must be constants\nat .*k.py:2"),
        ("try: out[0] = 1\n except Exception: pass", "cannot catch exceptions\nat .*k.py:2"),
        ("out[0] = buffer[0]", "pass it as an argument"),
        ("if out[0]: out[0] = 1", "a float16 stands for a bool"),
    ],
)
def test_numbas_internal_errors_are_explained(dev, tmp_path, body, cause):
    (file := tmp_path / "k.py").write_text(f"def k(out):\n {body}\n")
    scope = {"buffer": (out := dev.zeros(1, "float16")), "__name__": __name__}
    exec(compile(file.read_text(), file, "exec"), scope)
    with pytest.raises(ws.CompileError, match=cause):
        ws.jit(scope["k"])[1, 1](out)


@pytest.mark.parametrize("saved", [None, "", "def k(out:\n", "it's prose\n"])
def test_the_source_may_be_gone_or_edited(dev, tmp_path, saved):
    file = tmp_path / "k.py"
    exec(compile("def k(out):\n out[0] = 7\n", file, "exec"), scope := {"__name__": __name__})
    if saved is not None:
        file.write_text(saved)
    ws.jit(scope["k"])[1, 1](out := dev.zeros(1, "int32"))
    assert out.numpy()[0] == 7


def test_a_wrapper_has_its_own_parameters(dev):
    @ws.jit
    @functools.wraps(lambda out, value=1: None)
    def wrapper(out, value=ml_dtypes.bfloat16(-2)):  # noqa: B008
        out[0] = value

    wrapper[1, 1](out := dev.zeros(1, "int8"))
    assert out.numpy()[0] == -2


def test_the_cpu_device_reports_a_faults_file_name_unchanged(cpu, tmp_path):
    (file := tmp_path / "é.py").write_text("def k(out):\n out[1 << 40] = 1\n")
    exec(compile(file.read_text(), file, "exec"), scope := {"__name__": __name__})
    with pytest.raises(ws.KernelError, match=r"é\.py:2"):
        ws.jit(scope["k"])[1, 1](cpu.zeros(1, "int8"))


def test_any_name_will_do(dev):
    def größe(out):  # fmt: skip
        out[0] = 1

    größe.__name__ = 'main"); }'
    ws.jit(größe)[1, 1](out := dev.zeros(1, "int32"))
    assert out.numpy()[0] == 1


def test_without_numba_cuda_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(numba_cuda, "load", numba_cuda.load.__wrapped__)
    with pytest.raises(ImportError, match=r"pip install '\.\[jit\]'"):
        ws.jit(lambda: None)
