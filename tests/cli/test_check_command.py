"""`warpstore check` on scripts, and its options."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import racing
from racing import ScriptedEngine, finding

import warpstore as ws
from warpstore.checker.settings import Settings
from warpstore.cli import check_words

OPENING = f"""import sys
sys.path.append({str(Path(racing.__file__).parent)!r})
import warpstore as ws
from racing import launch
dev = ws.device()
"""


def script(body="launch(dev, 'clean')"):
    Path("user.py").write_text(f"{OPENING}{body}\n")
    return "user.py"


def saved():
    return json.loads(Path("out.json").read_text())


@pytest.fixture
def engine(monkeypatch, cpu):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cpu")
    return ScriptedEngine(monkeypatch)


def test_a_real_race_in_a_script(run, dev):
    body = "launch(dev, 'racy'); print('mine')"
    status, out, err = run("check", script(body), "--json", "out.json", "--device", dev.name)
    assert (status, out) == (1, "mine\n")
    assert err.startswith(f"warpstore: found unsynchronized at racy.cu:{racing.RACY_LINE}\n")
    assert err.endswith("1 error in 1 launch\n")
    assert [each["kind"] for each in saved()["findings"]] == ["unsynchronized"]


def test_a_script_runs_as_python_would_run_it(run, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cuda:99")
    body = """
import os, threading
threading.Timer(0.05, launch, (dev, 'clean')).start()
print(__name__, sys.argv[1:], sys.path[0], dev.name)
os.chdir('scratch')"""
    before = sys.argv, sys.path.copy(), Path.cwd()
    arguments = "--device=cpu", "--json", "out.json", "--", "-h", "--", "--strict"
    status, out, _ = run("check", script(body), *arguments)
    assert (status, out) == (0, f"__main__ ['-h', '--', '--strict'] {tmp_path} cpu\n")
    assert saved()["launches"] == 1
    assert (sys.argv, sys.path, Path.cwd()) == before
    assert os.environ["WARPSTORE_DEVICE"] == "cuda:99"


@pytest.mark.parametrize(
    ("told", "ending", "options", "expected"),
    [
        ({}, "", [], 0),
        ({}, "sys.exit(0)", [], 0),
        ({"severity": "warning"}, "", [], 0),
        ({"severity": "warning"}, "", ["--strict"], 1),
        ({"severity": "error", "gaps": ["a"]}, "sys.exit(5)", [], 1),
        ({"severity": "error"}, "", ["--suppress", "a.cu:1"], 0),
        ({"gaps": ["a"]}, "sys.exit(1)", [], 3),
        ({}, "sys.exit('wrong')", [], 3),
        ({"gaps": ["a"]}, "", [], 2),
        ({"gaps": ["a"]}, "", ["--allow-incomplete"], 0),
        ({}, "", ["--kernels", "other", "--allow-incomplete"], 2),
        ({}, "dev.compile('nonsense', 'k')", ["--allow-incomplete"], 2),
        ({}, "raise KeyboardInterrupt", ["--allow-incomplete"], 2),
    ],
)
def test_the_exit_status(run, engine, told, ending, options, expected):
    findings = [finding(severity=told["severity"])] if "severity" in told else []
    engine.queue(*findings, gaps=told.get("gaps", ()))
    assert run("check", script(f"launch(dev, 'clean')\n{ending}"), *options).status == expected


def test_a_failure_prints_the_scripts_own_traceback(run, engine):
    status, _, err = run("check", script("1 / 0"))
    assert status == 3
    assert 'user.py", line 6' in err
    assert "ZeroDivisionError" in err
    assert "runpy" not in err


def test_a_kernel_that_fails_is_a_failure_even_if_the_script_goes_on(run, engine):
    engine.queue(error=ws.KernelError("trap"))
    body = "try: launch(dev, 'clean')\nexcept ws.KernelError: pass"
    assert run("check", script(body)).status == 3


@pytest.mark.parametrize("options", ["", "raises=False"])
def test_a_check_in_the_script_hides_nothing(run, engine, options):
    engine.queue(finding())
    body = f"with ws.check({options}): launch(dev, 'clean')"
    assert run("check", script(body), "--json", "out.json", "--seed", 9).status == 1
    assert (saved()["launches"], saved()["findings"][0]["count"]) == (1, 1)
    request, settings = engine.seen[0]
    assert (request.launch.seed, settings.timeout) == (9, 60)


def test_a_stricter_check_in_the_script_counts(run, engine):
    engine.queue(finding(severity="warning"))
    assert run("check", script("with ws.check(strict=True): launch(dev, 'clean')")).status == 1


@pytest.mark.parametrize(
    ("options", "seeds"),
    [([], [77]), (["--schedules", 3], [77, 1, 2]), (["--schedules", 2, "--seed", 0], [0, 1])],
)
def test_schedules(run, engine, options, seeds):
    assert run("check", script("launch(ws.device(seed=77), 'clean')"), *options).status == 0
    assert [request.launch.seed for request, _ in engine.seen] == seeds


def test_schedules_are_refused_on_a_gpu(run, dev):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    status, _, err = run("check", script(), "--schedules", 2, "--device", dev.name)
    assert status == 2
    assert "--device cpu" in err


def test_stop_at_first_ends_the_program_and_the_schedules(run, engine):
    engine.queue(finding())
    body = "launch(dev, 'clean'); print('went on')"
    status, out, _ = run("check", script(body), "--stop-at-first", "--schedules", 3)
    assert (status, out, len(engine.seen)) == (1, "", 1)


def test_the_options_reach_the_engine(run, engine):
    engine.queue(finding(), finding(5, 5))
    Path("known").write_text("a.cu:5\n")
    options = "--granularity 4 --no-locks --no-warps --memory 2MiB --timeout 0 --kernels cl*"
    known = "--suppressions known --suppress a.cu:2"
    status, _, err = run("check", script(), *options.split(), *known.split())
    assert (status, err) == (0, "no races found in 1 launch; 2 suppressed\n")
    assert engine.seen[0][1] == Settings(4, False, False, 2 << 20, None)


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


def test_cleanup_that_waits_for_a_stuck_gpu_does_not_keep_the_process(start, cpu):
    body = """
import threading
from warpstore.checker.supervision import Supervisor
from warpstore.cli import check_ending
check_ending._UNWINDING_SECONDS = 0.1
Supervisor._leave_running = lambda self, request: self._on_stuck()  # as on a GPU
try: launch(dev, 'hanging')
finally: threading.Event().wait()"""
    process = start("check", script(body), "--json", "out.json", "--timeout=0.2", "--device=cpu")
    _, err = process.communicate(timeout=120)
    assert (process.returncode, len(saved()["findings"])) == (1, 1)
    assert "passed the timeout" in err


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
    assert check_words.sort(words, {"--json": True, "--strict": False}) == (
        ["--json", "out", "--strict"],
        ["a.cu", "b.cu"],
        ["-O3", *flags.split(), "--use_fast_math"],
        ["-DX", "--strict"],
    )
