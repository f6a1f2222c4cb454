"""`with ws.check():` around other processes. Each case is a program of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.checker.processes import environment
from warpstore.checker.processes.journal import Journal, Link

OPENING = """import concurrent.futures, multiprocessing as mp, os, subprocess, sys, threading, time
import shlex
import warpstore as ws
from scripted import launch, race

def python(text, **options):
    return subprocess.Popen([sys.executable, "-c", text], **options)

def show(report):
    print(report.launches, len(report.findings), *report.gaps)

RACE = "import scripted; scripted.race()"

if __name__ == "__main__":
"""


@pytest.fixture
def program(tmp_path):
    """Runs a program's main part, and gives the lines that it prints."""

    def program(body):
        indented = "".join(f"    {line}\n" for line in body.splitlines())
        (tmp_path / "user.py").write_text(OPENING + indented)
        paths = Path(ws.__file__).parents[1], Path(__file__).parents[1]
        settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        command = [sys.executable, "user.py"]
        options = {"capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run(command, cwd=tmp_path, env=settings, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return program


@pytest.mark.parametrize("how", ["fork", "spawn", "forkserver"])
def test_a_pool_is_checked_whenever_a_check_is_open(program, how):
    body = f"""
with mp.get_context({how!r}).Pool(1) as used, mp.get_context({how!r}).Pool(1) as unused:
    used.apply(race)
    with ws.check(raises=False) as first:
        used.apply(race), unused.apply(launch)
        inside = mp.get_context({how!r}).Pool(1)
        inside.apply(launch)
    used.apply(race), inside.apply(race)
    with ws.check() as second:
        used.apply(launch), inside.apply(launch)
    inside.terminate()
show(first), show(second)"""
    assert program(body) == ["3 1", "2 0"]


def test_a_race_in_a_child_raises_and_the_end_waits_for_it(program):
    body = """
try:
    with ws.check():
        launch(), python(RACE)
except ws.RaceError as error:
    show(error.report)"""
    assert program(body) == ["2 1"]


BUSY = "import time\nwhile time.process_time() < 0.2: pass\n"
ORPHANS = {
    "a shell's &": f"""words = [sys.executable, "-c", {BUSY!r} + RACE]
os.system(shlex.join(words) + " &")""",
    "a daemon": f"""if not os.fork():
    if not os.fork():
        os.setsid(), exec({BUSY!r}), race()
    os._exit(0)
os.wait()""",
}


@pytest.mark.parametrize("way", ORPHANS)
def test_the_end_waits_for_an_orphan(program, way):
    start = textwrap.indent(ORPHANS[way], "    ")
    body = f"with ws.check(raises=False) as report:\n    launch()\n{start}\nshow(report)"
    assert program(body) == ["2 1"]


def test_a_fork_does_not_wait_for_the_locks_of_other_threads(program):
    body = """
import signal
from warpstore.checker import routing
from warpstore.checker import plugins
def fork_while_held(lock):
    held, done = threading.Event(), threading.Event()
    def hold():
        with lock: held.set(), done.wait()
    threading.Thread(target=hold).start(), held.wait()
    if not (pid := os.fork()):
        race(), os._exit(0)
    (timer := threading.Timer(30, os.kill, (pid, signal.SIGKILL))).start()
    os.waitpid(pid, 0), timer.cancel(), done.set()
with ws.check(raises=False) as report:
    fork_while_held(plugins.registered[0].__self__._lock)
    if not os.fork():
        fork_while_held(routing.recipients()[0]._lock), os._exit(0)
    os.wait()
show(report)"""
    assert program(body) == ["2 1"]


@pytest.mark.parametrize(
    "start", ["python('import time; time.sleep(600)')", "subprocess.Popen(['sleep', '600'])"]
)
def test_a_child_that_sleeps_past_the_end_is_a_gap(program, start):
    if not Path("/proc/self/wchan").exists():
        pytest.skip("this kernel does not say what a process waits for")
    body = f"""
with ws.check(raises=False) as report:
    launch()
    child = {start}
child.kill(), show(report)"""
    assert program(body)[0].endswith("was still at work when the check ended")


def test_a_launch_that_outlasts_its_check_is_a_gap_and_its_race_goes_to_the_next(program):
    body = """
began, go, end = (mp.get_context("fork").Event() for _ in range(3))
def work():
    go.wait(), launch("error", during=lambda: (began.set(), end.wait()))
(worker := mp.get_context("fork").Process(target=work, name="w")).start()
with ws.check(raises=False) as first:
    go.set(), began.wait()
    second = (check := ws.check(raises=False)).__enter__()
end.set(), worker.join(), check.__exit__(None, None, None)
show(first), show(second)"""
    first, second = program(body)
    assert first.startswith("0 0 a launch was still running in process")
    assert second == "1 1"


def test_a_child_belongs_to_the_check_of_the_thread_that_started_it(program):
    body = """
turn, before = threading.Barrier(2), dict(os.environ)
def other():
    with ws.check(raises=False) as report:
        turn.wait(), turn.wait(), turn.wait()
        python(RACE).wait()
    show(report)
with ws.check(raises=False) as report:
    (thread := threading.Thread(target=other)).start()
    turn.wait(), python(RACE + "; scripted.launch()").wait(), turn.wait()
show(report), turn.wait(), thread.join()
print(dict(os.environ) == before)"""
    assert program(body) == ["2 1", "1 1", "True"]


def test_a_childs_own_check_takes_its_launches(program):
    text = "import scripted, warpstore\nwith warpstore.check(raises=False): scripted.race()"
    assert program(f"with ws.check() as r: launch(), python({text!r}).wait()\nshow(r)") == ["1 0"]


def test_stop_at_first_raises_in_the_worker(program):
    body = """
with ws.check(stop_at_first=True, raises=False), mp.get_context("fork").Pool(1) as pool:
    try: pool.apply(race)
    except ws.RaceError as error: show(error.report)"""
    assert program(body) == ["1 1"]


def test_a_kernels_error_that_ends_a_worker_raises(program):
    body = """
def die(): raise ws.KernelError("out of range")
try:
    with ws.check():
        (worker := mp.get_context("fork").Process(target=die, name="w")).start(), worker.join()
except ws.KernelError as error:
    print(str(error).replace(str(worker.pid), "N"))"""
    assert program(body) == ["a kernel's error was not handled in process N (w): out of range"]


def test_an_error_that_one_thread_of_a_worker_handles_hides_no_other(program):
    body = """
def work():
    del sys.modules["warpstore.checker"].engine  # the scripted one
    dev, cache = ws.device("cpu"), ws.Cache("1MiB", device=ws.device("cpu"))
    source = '''#include <warpstore.cuh>
    __global__ void k(ws::Array<const int> y, int i) { y[i]; }'''
    kernel = dev.compile(source, "k")
    x, y = (cache.create(name, 4, "int32") for name in ("x.npy", "y.npy"))
    concurrent.futures.ThreadPoolExecutor(1).submit(kernel.launch, 1, 1, x, 7).result()
    kernel.launch(1, 1, y, 9)
    try:
        y[0].numpy()
    except IndexError:
        os._exit(0)
with ws.check(raises=False, kernels="k") as report:
    (worker := mp.get_context("fork").Process(target=work)).start(), worker.join()
for gap in report.gaps: print(gap)"""
    (gap,) = program(body)
    assert "no call raised its error: index 7 is out of range" in gap


def test_a_worker_that_cannot_report_is_a_gap(program):
    body = """
import resource
def work():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)), race()
with ws.check(raises=False) as report:
    launch()
    (worker := mp.get_context("fork").Process(target=work)).start(), worker.join()
show(report)"""
    assert "could not report to the check" in program(body)[0]


def test_an_older_process_on_the_gpu_is_a_gap(program):
    driver = (
        "import ctypes; ctypes.CDLL(None).prctl(15, b'cuda-EvtHandlr'); print(flush=True); input()"
    )
    body = f"""
child = python({driver!r}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdout.readline()
with ws.check(raises=False) as report:
    launch()
child.kill(), show(report)"""
    assert "is older than the check" in program(body)[0]


def test_a_worker_of_an_older_forkserver_joins_before_it_launches(program):
    body = """
context = mp.get_context("forkserver")
(worker := context.Process(target=int)).start(), worker.join()
with ws.check(raises=False):
    text = "import sys; print('warpstore.checker.processes.worker' in sys.modules)"
    (worker := context.Process(target=exec, args=(text,))).start(), worker.join()"""
    assert program(body) == ["True"]


def test_the_programs_own_changes_to_the_environment_stay(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "old")
    owners = environment.owners()
    with ws.check(raises=False):
        assert [each.pid for each in environment.owners() - owners] == [os.getpid()]
        os.environ["PYTHONPATH"] += ":new"
    assert (os.environ["PYTHONPATH"], environment.owners()) == ("old:new", owners)


def test_a_torn_event_spoils_no_other(monkeypatch):
    monkeypatch.setattr("warpstore.checker.processes.procfs.status", lambda pid: None)
    journal = Journal()
    link = Link(journal.address)
    journal.exchange([f'"{"x" * 20000}"'])
    link.append(["first"])
    with Path(link._path).open("ab") as file:
        file.write(b'\n["to')
    link.append(["second"])
    assert len(link.read_checks()) == 20004
    assert (journal.exchange([]), journal.exchange([])) == ([["first"], ["second"]], [])
    journal.close()
    assert link.read_checks() == b"[]"
