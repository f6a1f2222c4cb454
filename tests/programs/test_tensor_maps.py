"""Tensor maps, and the other calls of the driver."""

import subprocess
import sys
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.checker.programs import build
from warpstore.checker.programs.run import run


@pytest.fixture
def program(hopper, built):
    return built(hopper, "tensor_maps.cu", "-arch=sm_90a", "-lcuda")


@pytest.mark.parametrize("how", ["tiles", "pixels"])
def test_kernels_copy_through_maps_wherever_those_are(hopper, program, how):
    assert run(program, [how], hopper) == 0


@pytest.mark.slow
def test_a_checked_kernel_copies_too(hopper, program):
    with ws.check(raises=False, timeout=60) as report:
        assert run(program, ["tiles"], hopper) == 0
    assert (report.launches, report.findings, report.gaps) == (3, [], []), str(report)


def test_a_refused_map_gives_a_status_and_a_reason(hopper, program, capfd):
    assert run(program, ["refusals"], hopper) == 0
    err = capfd.readouterr().err
    assert err.count("warpstore: a tensor map was refused: ") == 5
    assert "1 to 5 dimensions, not 1000" in err


def test_queries_of_the_driver(hopper, program):
    assert run(program, ["queries"], hopper) == 0


def test_the_driver_fills_memory_with_elements_of_each_size(hopper, program):
    assert run(program, ["fills"], hopper) == 0


@pytest.mark.parametrize("how", ["linked", "looked-up"])
def test_another_call_of_the_driver_is_named(hopper, program, how):
    with pytest.raises(ws.DeviceError, match=r"calls cuMemAlloc, which .* CUDA driver lacks"):
        run(program, [how], hopper)


@pytest.mark.slow
def test_a_binary_that_was_linked_with_the_driver(dev, tmp_path):
    (tmp_path / "stub.c").write_text("int cuDeviceGetCount(int* count) { return 34; }")
    (tmp_path / "main.c").write_text(
        "#include <cuda.h>\nint main() { int n; return cuDeviceGetCount(&n) || n != 1; }"
    )
    stub = "-shared", "-Xlinker=-soname,libcuda.so.1", "stub.c", "-o", "libcuda.so"
    for words in (stub, ("main.c", "-L.", "-lcuda", "-o", "program")):
        subprocess.run([build._find_nvcc(), "-cudart=none", *words], check=True, cwd=tmp_path)
    assert run(tmp_path / "program", [], dev) == 0


@pytest.mark.slow
def test_python_under_a_program_finds_the_gpus_that_it_would_alone(dev, capfd):
    script = "from warpstore.backends.cuda.driver import count_gpus; print(count_gpus())"
    command = [sys.executable, "-c", script]
    alone = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert run(Path("/usr/bin/env"), command, dev) == 0
    assert capfd.readouterr().out == alone
