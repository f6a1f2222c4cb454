import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import observing

import warpstore as ws
from warpstore.checker.programs.run import run
from warpstore.errors import RaceError


def watching(look):
    def intercept(request):
        look(request)

    return observing(intercept=intercept)


@pytest.mark.slow
def test_the_calls_that_test_programs_use(dev, built, capfd):
    status = run(built(dev, "calls.cu", "-O2", "--default-stream=per-thread"), [], dev)
    out, err = capfd.readouterr()
    assert status == 0, err
    assert out == "before\nkernel 1\ncallback\ndone\n"
    assert "increment was not launched: a block must be" in err


@pytest.mark.slow
def test_thrust(dev, built):
    assert run(built(dev, "library.cu"), [], dev) == 0


def test_the_hook_gets_names_lines_and_live_allocations(dev, built):
    requests = []
    with watching(requests.append):
        assert run(built(dev, "endings.cu"), [], ws.device(dev.name, seed=5)) == 0
    (request,) = requests
    assert request.kernel.name == "demo::store<3>"
    assert 'endings.cu"' in request.kernel.compiled.ptx
    assert ".loc" in request.kernel.compiled.ptx
    assert request.launch.seed == 5
    address = int.from_bytes(request.launch.parameters[0], "little")
    assert list(request.spans) == [(address, 512, "allocation 2 (cudaMalloc, 512 B)")]


def test_arguments_input_and_status_pass_through(dev, built):
    script = (
        "import pathlib, sys, warpstore; from warpstore.checker.programs.run import run;"
        "sys.exit(run(pathlib.Path(sys.argv[1]), sys.argv[3:], warpstore.device(sys.argv[2])))"
    )
    command = [sys.executable, "-c", script, built(dev, "endings.cu"), dev.name, "echo", "$a b;"]
    done = subprocess.run(command, input="x", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (42, "$a b; x\n")


def test_a_signal_gives_the_status_that_a_shell_would(dev, built):
    assert run(built(dev, "endings.cu"), ["signal"], dev) == 143


def test_each_process_of_a_program_is_served(dev, built, capfd):
    arguments = ["-c", '"$0" && "$0" fork', str(built(dev, "endings.cu"))]
    assert run(Path("/bin/sh"), arguments, dev) == 0
    assert capfd.readouterr().out == "cudaSuccess\n" * 3


@pytest.mark.parametrize(
    ("how", "error", "cause"),
    [("overrun", "IllegalAddress", "out-of-bounds"), ("assert", "Assert", "`index >= 0` failed")],
)
def test_a_failed_kernel_is_a_sticky_error_and_fails_the_run(cpu, built, capfd, how, error, cause):
    assert run(built(cpu, "endings.cu"), [how], cpu) == 1
    out, err = capfd.readouterr()
    assert out == f"cudaError{error}\n"
    assert err.startswith("warpstore: kernel demo::store<3>: ")
    assert cause in err
    assert "endings.cu:" in err


def test_each_run_has_the_heap_that_it_asks_for(cpu, built):
    assert [run(built(cpu, "endings.cu"), ["hoard"], cpu) for _ in range(2)] == [0, 0]


def test_an_unsupported_call_is_named(dev, built):
    with pytest.raises(ws.DeviceError, match="calls cudaGraphLaunch, which"):
        run(built(dev, "endings.cu"), ["graph"], dev)


@pytest.mark.parametrize("exception", [RaceError, KeyboardInterrupt, SystemExit])
def test_an_exception_from_a_launch_kills_the_program(dev, built, capfd, exception):
    def stop(request):
        raise exception

    with watching(stop), pytest.raises(exception):
        run(built(dev, "endings.cu"), ["linger"], dev)
    with pytest.raises(ProcessLookupError):
        os.kill(int(capfd.readouterr().out), 0)


def test_run_by_itself_a_program_says_what_to_do(dev, built):
    done = subprocess.run([built(dev, "endings.cu")], capture_output=True, text=True)
    assert done.returncode == 2
    assert "warpstore check PROGRAM" in done.stderr
