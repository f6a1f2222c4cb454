"""`warpstore check` on scripts, and its options."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import racing

from warpstore.checker import scripts
from warpstore.checker.processes import procfs
from warpstore.cli import check_arguments

OPENING = f"""import sys
sys.path.append({str(Path(racing.__file__).parent)!r})
import warpstore as ws
"""


def script(body="launch(dev, 'clean')"):
    Path("user.py").write_text(f"{OPENING}from racing import launch\ndev = ws.device()\n{body}\n")
    return "user.py"


def scripted(body="launch()"):
    Path("user.py").write_text(f"{OPENING}from scripted import launch, race, seen\n{body}\n")
    return "user.py"


def saved():
    return json.loads(Path("out.json").read_text())


def test_a_real_race_in_a_script(check, dev):
    status, out, err = check(script("launch(dev, 'racy'); print('mine')"), device=dev.name)
    assert (status, out) == (1, "mine\n")
    assert err.startswith(f"warpstore: found unsynchronized at racy.cu:{racing.RACY_LINE}\n")
    assert err.endswith("1 error in 1 launch\n")
    (race,) = saved()["findings"]
    assert (race["kind"], race["pid"], race["process"]) == ("unsynchronized", None, None)


def test_a_script_runs_as_python_would_run_it(check, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cuda:99")
    body = """
import os, threading
threading.Timer(0.05, launch).start()
print(__name__, sys.argv[1:], sys.path[0], os.environ["WARPSTORE_DEVICE"])
os.chdir('scratch')"""
    before = dict(os.environ)
    status, out, _ = check(scripted(body), "--", "-h", "--", "--strict")
    assert (status, out) == (0, f"__main__ ['-h', '--', '--strict'] {tmp_path} cpu\n")
    assert saved()["launches"] == 1
    assert dict(os.environ) == before


def test_a_script_gets_the_input_and_pythons_flags(start):
    program = scripted("launch(); print(input(), __debug__)")
    process = start("check", program, "--device=cpu", python=["-O"], stdin=subprocess.PIPE)
    assert process.communicate("words\n", timeout=120)[0] == "words False\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        ("launch(); sys.exit(0)", [], 0),
        ("launch('warning')", [], 0),
        ("launch('warning')", ["--strict"], 1),
        ("launch('error', gaps=['a']); sys.exit(5)", [], 1),
        ("race()", ["--suppress", "a.cu:1"], 0),
        ("launch(gaps=['a']); sys.exit(130)", [], 3),
        ("launch(); sys.exit('wrong')", [], 3),
        ("launch(gaps=['a'])", [], 2),
        ("launch(gaps=['a'])", ["--allow-incomplete"], 0),
        ("launch()", ["--kernels", "other", "--allow-incomplete"], 2),
        ("launch(); raise ws.CompileError('nonsense')", ["--allow-incomplete"], 2),
        ("launch(); raise KeyboardInterrupt", ["--allow-incomplete"], 2),
        ("try: launch(error=ws.KernelError('trap'))\nexcept ws.KernelError: pass", [], 3),
        ("with ws.check(strict=True): launch('warning')", [], 1),
        ("launch()\nwith ws.check(kernels='other', raises=False): race()", [], 1),
    ],
)
def test_the_exit_status(check, body, options, expected):
    assert check(scripted(body), *options).status == expected


def test_a_failure_prints_the_scripts_own_traceback(check):
    status, _, err = check(scripted("1 / 0"))
    assert status == 3
    assert 'user.py", line 5' in err
    assert "ZeroDivisionError" in err
    assert err.count('  File "') == 1


@pytest.mark.parametrize("options", ["", "raises=False"])
def test_a_check_in_the_script_hides_nothing(check, options):
    body = f"with ws.check({options}): race(); print(seen[0][0], seen[0][1].timeout)"
    assert check(scripted(body), "--seed", 9)[:2] == (1, "9 60.0\n")
    assert (saved()["launches"], saved()["findings"][0]["count"]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "seeds"),
    [([], "77"), (["--schedules", 3], "77 1 2"), (["--schedules", 2, "--seed", 0], "0 1")],
)
def test_schedules(check, options, seeds):
    status, out, _ = check(scripted("launch(seed=77); print(seen[0][0])"), *options)
    assert (status, out.split()) == (0, seeds.split())


def test_schedules_are_refused_on_a_gpu(check, dev):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    status, _, err = check(script(), "--schedules", 2, device=dev.name)
    assert status == 2
    assert "--device cpu" in err


def test_stop_at_first_unwinds_the_program_and_ends_the_schedules(check):
    body = "try: race(); print('went on')\nexcept Exception: print('caught')\nfinally: print('end')"
    status, out, err = check(scripted(body), "--stop-at-first", "--schedules", 3)
    assert (status, out, saved()["launches"]) == (1, "end\n", 1)
    assert "Traceback" not in err


def test_the_options_reach_the_engine(check):
    Path("known").write_text("a.cu:5\n")
    options = "--granularity 4 --no-locks --no-warps --memory 2MiB --timeout 0 --kernels k*"
    known = "--suppressions known --suppress a.cu:1"
    body = "race(); launch('error', line=5); launch(name='other'); print(*seen[0][1])"
    status, out, err = check(scripted(body), *options.split(), *known.split())
    assert (status, err) == (0, "no races found in 2 launches; 2 suppressed\n")
    assert out == f"4 False False {2 << 20} None\n"


@pytest.mark.parametrize(
    ("kernel", "status"), [("trapping", 1), ("only_trapping", 3), ("hanging", 1), ("waiting", 2)]
)
@pytest.mark.slow
@pytest.mark.no_memcheck("its kernel faults or hangs on purpose, in a child")
def test_the_report_survives_a_real_trap_or_hang(start, dev, kernel, status):
    timeout = "1" if kernel in ("hanging", "waiting") else "0"
    options = "--json", "out.json", "--timeout", timeout, "--device", dev.name
    process = start("check", script(f"launch(dev, {kernel!r})"), *options)
    _, err = process.communicate(timeout=120)
    assert process.returncode == status, err
    assert " in 1 launch" in err
    assert len(saved()["findings"]) == (status == 1)


def test_cleanup_that_never_ends_does_not_keep_the_command(check, monkeypatch):
    monkeypatch.setattr(scripts, "_UNWINDING_SECONDS", 0.1)
    body = """
import threading, time
try: launch("error", error=ws.KernelError("timed out"), during=lambda: time.sleep(0.02))
finally: threading.Event().wait()"""
    status, _, err = check(scripted(body), "--timeout=0.01")
    assert (status, len(saved()["findings"])) == (1, 1)
    assert "passed the timeout" in err


@pytest.mark.parametrize(("number", "kill"), [("SIGINT", os.killpg), ("SIGTERM", os.kill)])
def test_a_signal_interrupts_the_script_once(start, number, kill):
    body = """
import time
race()
try: print(flush=True); time.sleep(600)
except KeyboardInterrupt: time.sleep(0.5); print("cleaned up")"""
    process = start(
        *("check", scripted(body), "--device=cpu"),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdout.readline()
    kill(process.pid, getattr(signal, number))
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (1, "cleaned up\n")
    assert "the run was interrupted" in err


def test_the_script_does_not_outlive_a_command_that_is_killed(start):
    body = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    process = start("check", scripted(body), "--device=cpu")
    pid, deadline = int(process.stdout.readline()), time.monotonic() + 60
    process.kill()
    while procfs.is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not procfs.is_alive(pid)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
@pytest.mark.no_memcheck("its kernel hangs on purpose, in a child")
def test_the_report_survives_a_signal_in_a_real_kernel(start, dev, number):
    body = """
import numpy, racing
launch(dev, 'racy')
waiting, out = dev.compile(racing.SOURCE, 'waiting'), dev.zeros(2, 'int32')
waiting.launch(1, 1, dev.asarray(numpy.ones(2, 'int32')))  # ends at once, and leaves it compiled
print(flush=True)
waiting.launch(1, 1, out)"""
    process = start(
        *("check", script(body), "--json", "out.json", "--device", dev.name),
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    process.stdout.readline()
    process.send_signal(number)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "the run was interrupted" in err
    assert (len(saved()["findings"]), saved()["complete"]) == (1, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name CUDA sources"),
        ("missing.cu", "missing.cu does not exist"),
        ("scratch", "scratch is not a file"),
        ("notes", "not a .cu file"),
        ("user.py 100", "arguments go after --"),
        ("user.py notes", "arguments go after --"),
        ("user.py --stict", "no option --stict"),
        ("user.py --json", "--json needs a value"),
        ("user.py --json no/such.json", "no/such.json: No such file"),
        ("user.py --json scratch", "Is a directory"),
        ("user.py --json user.py", "would overwrite"),
        ("user.py --schedules 0", "at least 1"),
        ("user.py --seed -1", "seeds are between"),
        ("user.py --timeout -1", "timeout must be"),
        ("user.py --granularity 3", "power of two"),
        ("user.py --memory lots", "not a size"),
        ("user.py --suppress nonsense", "not a suppression"),
        ("user.py --suppressions notes", "notes, line 1"),
        ("user.py --device tpu", "no device 'tpu'"),
        ("no-such-command", "no-such-command does not exist"),
        ("python3 -m user", "arguments go after --"),
    ],
)
def test_a_mistake_is_refused_before_the_run(run, words, message):
    script("print('ran')")
    Path("notes").write_text("some words\n")
    status, out, err = run("check", *words.split())
    assert (status, out) == (2, "")
    assert message in err


def test_nvccs_flags_are_kept_as_typed():
    flags = "-DFIXED -D X=a.cu -Ihere -arch sm_90 -std=c++17 -Xcompiler --strict -rdc=true -G"
    words = f"-O3 a.cu --json out {flags} b.cu --strict --use_fast_math -- -DX --strict".split()
    assert check_arguments.split_arguments(words, {"--json": True, "--strict": False}) == (
        ["--json", "out", "--strict"],
        ["a.cu", "b.cu"],
        ["-O3", *flags.split(), "--use_fast_math"],
        ["-DX", "--strict"],
    )
