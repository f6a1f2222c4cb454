"""Programs for sm_90a, and for newer devices."""

import subprocess
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.checker.options import Options
from warpstore.checker.programs import build
from warpstore.checker.programs.flags import adapt
from warpstore.checker.programs.run import run
from warpstore.checker.supervision import UNCHECKED, Supervisor

PARTS = Path(__file__).with_name("parts")


def nvcc(*arguments):
    subprocess.run([build._find_nvcc(), *arguments], check=True, cwd=PARTS)


def supervised(binary, arguments, dev):
    """Return the command's exit status, its messages, and its report."""
    said = []
    supervisor = Supervisor(Options(), said.append, lambda: None)
    supervisor.run(lambda: lambda: run(binary, arguments, dev, supervisor))
    return supervisor.status(allow_incomplete=True), "\n".join(said), str(supervisor.report)


@pytest.mark.parametrize(
    ("given", "architecture", "built_for"),
    [
        ("-arch=sm_90a", 90, "90a"),
        ("--gpu-architecture compute_90a -code sm_90a", 90, "90a"),
        ("-gencode arch=compute_90a,code=sm_90a", 90, "90a"),
        ("-gencode=code=sm_90a,arch=compute_90", 90, "90"),
        ('--generate-code=arch=compute_90a,code="sm_90a,compute_90a"', 90, "90a"),
        ("-arch=sm_90a -gencode arch=compute_90,code=sm_90 -arch=sm_100a", 90, "90a"),
        ("-arch=sm_80 -arch=sm_100a", 90, "80"),
        ("-arch=sm_100a", 90, "100a"),
        ("-arch=sm_120f", 90, "120f"),
        ("-arch=sm_120", 90, "90"),
        ("-arch=sm_90a", 100, "90"),
        ("-arch=sm_100f", 103, "100f"),
    ],
)
def test_the_target_that_flags_ask_for(given, architecture, built_for):
    expected = f"-gencode=arch=compute_{built_for},code=compute_{built_for}"
    assert adapt(given.split(), architecture) == [expected, "-lineinfo"]


@pytest.mark.slow
def test_separate_device_code_from_source(hopper, built, capfd):
    binary = built(hopper, "parts/portable.cu", "parts/specific.cu", "-rdc=true", "-arch=sm_90a")
    assert run(binary, [], hopper) == 0
    assert capfd.readouterr().out == "specific 7\n"


@pytest.mark.slow
def test_a_binary_whose_parts_have_both_targets(hopper, tmp_path, capfd):
    portable, specific, binary = (tmp_path / name for name in ("a.o", "b.o", "program"))
    nvcc("-dc", "-arch=sm_90", "portable.cu", "-o", portable)
    nvcc(
        "-dc",
        "-arch=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
        "specific.cu",
        "-o",
        specific,
    )
    nvcc("-arch=sm_90a", "-cudart=shared", portable, specific, "-o", binary)
    with ws.check(raises=False):
        assert run(binary, [], hopper) == 0
    assert capfd.readouterr().out == "specific 7\n"


@pytest.mark.slow
def test_portable_ptx_does_not_stand_in_for_specific_machine_code(hopper, tmp_path):
    codes = "-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=compute_90"
    nvcc(*codes, "-include", "portable.cu", "-cudart=shared", "specific.cu", "-o", tmp_path / "k")
    with pytest.raises(ws.CompileError, match=r"no PTX for sm_90a.*code=compute_90a"):
        run(tmp_path / "k", [], hopper)


def test_an_instruction_of_a_newer_device_is_not_the_program_s_failure(cpu, built):
    status, said, report = supervised(built(cpu, "blackwell.cu", "-arch=sm_100a"), [], cpu)
    assert status == UNCHECKED
    assert said.startswith("kernel multiply: ")
    assert "blackwell.cu:" in said
    assert "multiply: warpstore cannot run it: " in report
    assert all("tcgen05.alloc" in each and "fail" not in each for each in (said, report))


def test_a_program_that_wants_a_newer_device_is_not_blamed(hopper, built):
    binary = built(hopper, "blackwell.cu", "-arch=sm_100a")
    status, _, report = supervised(binary, ["asks"], hopper)
    assert status == UNCHECKED
    assert "the program is built for sm_100a, and the device is sm_90" in report


def test_a_gpu_refuses_code_for_a_newer_one(gpu, hopper, built):
    with pytest.raises(ws.DeviceError, match="built for sm_100a, and the device is sm_90"):
        run(built(gpu, "blackwell.cu", "-arch=sm_100a"), [], gpu)


@pytest.mark.slow
def test_a_failed_build_says_that_the_target_was_changed(hopper, tmp_path):
    (tmp_path / "k.cu").write_text("#if __CUDA_ARCH__ == 900\n#error too old\n#endif\n")
    with pytest.raises(
        ws.CompileError, match="for sm_90, which the device runs in place of sm_120"
    ):
        build.build([tmp_path / "k.cu"], ["-arch=sm_120"], tmp_path, hopper)
