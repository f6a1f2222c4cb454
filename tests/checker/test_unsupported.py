"""An instruction that the CPU device lacks is a gap, and never the program's failure."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.errors import UnsupportedInstructionError

SOURCE = """
__global__ void lacking(unsigned* out) {
  asm volatile("multimem.ld_reduce.add.u32 %0, [%1];" : "=r"(out[0]) : "l"(out + 1));
}"""
SCRIPT = f"""
import threading
import warpstore as ws

def launch():
    dev = ws.device()
    dev.compile({SOURCE!r}, "lacking").launch(2, 1, dev.zeros(2, "uint32"))
"""
GAP = "lacking: warpstore cannot run it: "


def python(folder, *arguments):
    settings = {
        "PYTHONPATH": str(Path(ws.__file__).parents[1]),
        "WARPSTORE_DEVICE": "cpu",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )


def test_a_check_has_a_gap_that_names_the_instruction(cpu):
    kernel = cpu.compile(SOURCE, "lacking")
    with (
        pytest.warns(RuntimeWarning, match=f"{GAP}.*multimem"),
        ws.check() as report,
        pytest.raises(UnsupportedInstructionError, match="multimem"),
    ):
        kernel.launch(2, 1, cpu.zeros(2, "uint32"))
    assert not report.complete
    assert "fail" not in str(report)


@pytest.mark.slow
def test_a_child_that_it_ends_has_not_failed(cpu, tmp_path):
    with pytest.warns(RuntimeWarning, match=GAP), ws.check() as report:
        assert python(tmp_path, "-c", f"{SCRIPT}launch()").returncode == 1
    assert "fail" not in str(report)


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("launch()", []),
        pytest.param("threading.Thread(target=launch).start()", [], marks=pytest.mark.slow),
        pytest.param("try: launch()\nexcept Exception: exit(5)", [], marks=pytest.mark.slow),
        pytest.param("launch()", ["--kernels", "other"], marks=pytest.mark.slow),
    ],
)
def test_the_command_could_not_check_the_script(cpu, tmp_path, ending, options):
    (tmp_path / "user.py").write_text(SCRIPT + ending)
    done = python(tmp_path, "-m", "warpstore", "check", "user.py", "--allow-incomplete", *options)
    assert done.returncode == 2, done.stderr
    assert "needs an instruction that warpstore's CPU device lacks" in done.stderr
    assert "multimem" in done.stderr
    assert "failed" not in done.stderr
    assert "exited with" not in done.stderr


@pytest.mark.slow
def test_pytest_skips_the_test_and_warns(cpu, tmp_path):
    (tmp_path / "test_user.py").write_text(f"{SCRIPT}def test_it(): launch()")
    done = python(tmp_path, "-m", "pytest", "-p", "pytest_warpstore", "--warpstore-check", "-rs")
    assert done.returncode == 0, done.stdout
    assert "1 skipped, 1 warning" in done.stdout
    assert "test_user.py" in next(e for e in done.stdout.splitlines() if e.startswith("SKIPPED"))
    assert "the race check is incomplete" in done.stdout
    assert "multimem" in done.stdout
