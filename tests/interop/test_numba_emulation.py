"""What only the CPU device does for Numba: its errors, and how it comes and goes."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checking import assert_clean

import warpstore as ws
from warpstore.compiler import numba_cuda

pytest.importorskip("numba_cuda")
cuda = numba_cuda.load()
pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")

SCRIPT = """
import numpy as np
from numba import cuda

@cuda.jit("void(int32[:], int32[:])")
def race(ticket, order):
    order[cuda.atomic.add(ticket, 0, 1)] = cuda.threadIdx.x

@cuda.jit("void(int32[:])")
def bump(x):
    x[0] += 1

order = cuda.device_array(64, "int32")

def test_clean():
    bump[1, 1](order)

def test_racy():
    bump[1, 64](order)

if __name__ == "__main__":
    race[1, 64](np.zeros(1, "int32"), order)
    print(*order.copy_to_host())
"""


@pytest.fixture(autouse=True)
def cpu_by_default(monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cpu")


@pytest.fixture
def unchecked():
    with ws.check(kernels="no_kernel", raises=False):
        yield


@cuda.jit
def copy(target, source):
    target[cuda.grid(1)] = source[cuda.grid(1)]


def run_python(*words, folder):
    (folder / "test_script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(ws.__file__).parents[1])}
    command = [sys.executable, "-m", *words]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


def test_an_access_outside_an_array_is_a_finding():
    with ws.check(raises=False) as report:
        x = cuda.to_device(np.arange(8))
        copy[1, 4](x[:3], x[4:])
        assert list(x.copy_to_host()) == [4, 5, 6, 3, 4, 5, 6, 7]
    (found,) = report.findings
    assert (found.kind, found.buffer, found.offset) == ("out-of-bounds", "target", 24)
    assert found.accesses[0].line == inspect.getsourcelines(copy.py_func)[1] + 2


def test_an_unchecked_access_outside_an_array_names_it_and_the_line():
    line = inspect.getsourcelines(copy.py_func)[1] + 2
    with ws.check(kernels="no_kernel", raises=False):
        x = cuda.to_device(np.arange(8))
        with pytest.raises(ws.KernelError, match="offset 56 in source, which has 56") as caught:
            copy[1, 8](x, np.zeros(7, int))
        assert str(caught.value).startswith("kernel copy: out-of-bounds global load")
        assert f"{__file__}:{line}" in str(caught.value)
        with pytest.raises(ws.KernelError, match=r"store .* offset 24 in target, which has 24"):
            copy[1, 4](x[:3], x[4:])
        copy[1, 8](x, np.full(8, 5))
        assert list(x.copy_to_host()) == [5] * 8


@pytest.mark.usefixtures("unchecked")
def test_a_wait_that_cannot_end_is_an_error():
    @cuda.jit
    def wait(flag):
        while cuda.atomic.cas(flag, 0, 1, 2) == 0:
            pass

    with pytest.raises(ws.KernelError, match="kernel wait: deadlock"):
        wait[1, 1](np.zeros(1, "int32"))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("shape", "message"),
    [((0, 1), "a grid must be"), ((1, (32, 33)), "at most 1024"), ((1, 1, 0, 49153), "49152")],
)
def test_a_launch_that_no_gpu_takes_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        copy[shape](np.arange(1), np.arange(1))


@pytest.mark.usefixtures("unchecked")
def test_what_needs_a_gpu_is_named():
    class OnGpu:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (4,), "typestr": "<i8", "data": (4096, False), "version": 3}

    x = cuda.to_device(np.arange(4))
    copy[1, 4](x, x)
    for call, message in [
        (x.get_ipc_handle, "CUDA IPC"),
        (copy.get_regs_per_thread, "`regs` needs a GPU"),
        (lambda: cuda.select_device(1), "there is no 1"),
        (lambda: cuda.cudadrv.driver.driver.cuStreamCreate(0), "cuStreamCreate needs a GPU"),
        (lambda: copy[1, 4](x, OnGpu()), "argument source is not in the cpu device's memory"),
        (cuda.as_cuda_array(OnGpu()).copy_to_host, "array is not in the cpu device's memory"),
    ]:
        with pytest.raises(ws.DeviceError, match=message):
            call()


@pytest.mark.usefixtures("unchecked")
def test_what_would_not_link_for_a_gpu_fails_as_it_is_compiled():
    missing = cuda.declare_device("missing", "int32()")

    def call(out):
        out[0] = missing()

    with pytest.raises(Exception, match="missing"):
        cuda.jit("void(int32[:])")(call)


@pytest.mark.usefixtures("unchecked")
def test_a_read_only_mapping_is_not_written_back(path):
    np.save(path, np.arange(4))
    copy[1, 4](out := np.zeros(4, int), np.load(path, mmap_mode="r"))
    assert list(out) == [0, 1, 2, 3]


@pytest.mark.usefixtures("unchecked")
def test_a_kernel_prints(capsys):
    cuda.jit(lambda value: print("value", value))[1, 1](7)
    assert capsys.readouterr().out == "value 7\n"


@pytest.mark.slow
def test_cpu_tensors_are_used_in_place():
    torch = pytest.importorskip("torch")
    x = torch.arange(8)
    with ws.check(raises=False) as report:
        copy[1, 4](x[::2], x[1::2])
        assert_clean(report)
        copy[1, 4](x[:3].clone(), x)
    assert [(each.buffer, each.offset) for each in report.findings] == [("target", 24)]
    assert x.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]


def test_numba_is_restored_and_arrays_last_until_the_next_check():
    def state():
        return cuda.cudadrv.driver.driver, cuda.codegen.CUDACodeLibrary.get_cufunc

    before = state()
    with ws.check():
        copy[1, 4](x := cuda.device_array(4, int), np.arange(4))
    assert state() == before
    with ws.check():
        copy[1, 4](out := np.zeros(4, int), x)
    assert list(out) == [0, 1, 2, 3]


@pytest.mark.parametrize("cpu_first", [False, True])
def test_one_compiled_kernel_runs_on_both_devices(gpu, monkeypatch, cpu_first):
    kernel = cuda.jit(copy.py_func)

    def run():
        kernel[1, 4](out := cuda.device_array(4, int), np.arange(4))
        assert list(out.copy_to_host()) == [0, 1, 2, 3]
        return cuda.get_current_device().name

    for name in ["cpu", gpu.name, "cpu"][not cpu_first :]:
        monkeypatch.setenv("WARPSTORE_DEVICE", name)
        with ws.check() as report:
            assert ("CPU" in run()) == (name == "cpu")
        assert_clean(report)
        assert "CPU" not in run()
    assert len(kernel.overloads) == 1


def test_the_pytest_option_covers_kernels_that_collection_compiles(tmp_path):
    options = "-p", "pytest_warpstore", "--warpstore-check", "-p", "no:cacheprovider"
    done = run_python("pytest", *options, folder=tmp_path)
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "test_script.py:11" in done.stdout


@pytest.mark.slow
def test_numbas_simulator_is_a_gap_that_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    done = run_python("warpstore", "check", "test_script.py", folder=tmp_path)
    assert "unset NUMBA_ENABLE_CUDASIM" in done.stderr


@pytest.mark.slow
def test_the_commands_seed_picks_the_schedule(tmp_path):
    def order(seed):
        done = run_python("warpstore", "check", "test_script.py", "--seed", seed, folder=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert order("1") == order("1") != order("2")
