"""`warpstore check` on scripts that start processes, or end in odd ways."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import racing

from warpstore.checker.processes import job

TESTS = str(Path(racing.__file__).parent)
OPENING = """import atexit, os, subprocess, sys, threading, time
import concurrent.futures, multiprocessing as mp
import warpstore as ws
{launches}

def in_worker(target, *args, how="fork"):
    (worker := mp.get_context(how).Process(target=target, args=args)).start()
    worker.join()

def python(text, **options):
    return subprocess.Popen([sys.executable, "-c", text], **options)

RACE = "import scripted; scripted.race()"

if __name__ == "__main__":
"""
SCRIPTED = "from scripted import launch, race, seen"
REAL = """import numpy, racing
import concurrent.futures.thread  # which Python refuses to import as it exits
def launch(): racing.launch(ws.device(), "clean")
def race(): racing.launch(ws.device(), "racy")
def fail():
    global y
    numpy.save("y.npy", numpy.zeros(4, "int32"))
    y, dev = ws.Cache("1MiB").open("y.npy"), ws.device()
    source = "#include <warpstore.cuh>\\n__global__ void k(ws::Array<const int> y) { y[9]; }"
    dev.compile(source, "k").launch(1, 1, y)
def fail_and_leave(): fail(); os._exit(0)
def fail_and_die(): fail(); ws.device().synchronize()
def fail_and_handle():
    try: fail_and_die()
    except IndexError: os._exit(0)
"""


@pytest.fixture(autouse=True)
def _helpers_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TESTS, prepend=os.pathsep)


def script(body, launches=SCRIPTED):
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    Path("user.py").write_text(OPENING.format(launches=launches) + indented)
    return "user.py"


def saved():
    return json.loads(Path("out.json").read_text())


WAYS = {
    "os._exit": "race(); os._exit(0)",
    "a kill": "race(); os.kill(os.getpid(), 9)",
    "exec": "os.execv(sys.executable, [sys.executable, '-c', RACE])",
    "an exit hook": "atexit.register(race)",
    "a late thread": "threading.Timer(0.1, race).start()",
    "os.fork": "os.wait() if os.fork() else race()",
    "fork": "in_worker(race)",
    "spawn": "in_worker(race, how='spawn')",
    # The test's own temporary folder may be too long a name for its socket.
    "forkserver": "os.environ['TMPDIR'] = '/tmp'; in_worker(race, how='forkserver')",
    "a terminated pool": "with mp.get_context('fork').Pool(2) as pool: pool.apply(race)",
    "an executor": "concurrent.futures.ProcessPoolExecutor(2).submit(race)",
    "subprocess": "python(RACE).wait()",
    "its own environment": "python(RACE, env={'PYTHONPATH': os.pathsep.join(sys.path)}).wait()",
    "a grandchild": "in_worker(in_worker, race)",
    "an orphan": "python('import time; time.sleep(0.2);' + RACE, start_new_session=True)",
    "a check of the script's": "with ws.check(raises=False): in_worker(race)",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_race_is_found_and_counted(check, way):
    status, _, err = check(script(f"launch()\n{WAYS[way]}"))
    assert (status, saved()["launches"], saved()["gaps"]) == (1, 2, []), err


def test_a_real_race_names_its_process(check, dev):
    body = "launch(); in_worker(race, how='spawn')"
    status, _, err = check(script(body, REAL), device=dev.name)
    (race,) = saved()["findings"]
    assert (status, saved()["launches"], race["process"]) == (1, 2, "SpawnProcess-1")
    assert race["accesses"][0]["line"] == racing.RACY_LINE
    assert err.count(f" in process {race['pid']} (SpawnProcess-1)\n") == 2


@pytest.mark.slow
@pytest.mark.parametrize("way", ["atexit.register(race)", "threading.Timer(0.5, race).start()"])
def test_the_checker_can_start_while_python_exits(check, dev, way):
    launches = """dev = ws.device()
out = dev.zeros(1, "int32")
racy = dev.compile("__global__ void k(int* o) { *o = blockIdx.x; }", "k")
def race(): racy.launch(2, 1, out)"""
    status, _, err = check(script(way, launches), device=dev.name)
    assert (status, saved()["gaps"]) == (1, []), err


def test_clean_workers_are_clean(check):
    body = "with mp.get_context('spawn').Pool(2) as pool: pool.starmap(launch, [()] * 50)"
    assert check(script(body)) == (0, "", "no races found in 50 launches\n")


def test_the_options_reach_a_worker(check):
    body = "in_worker(lambda: (launch(name='other'), launch('warning'), print(seen, flush=True)))"
    options = "--kernels=k", "--strict", "--seed=5", "--schedules=2", "--timeout=7"
    status, out, _ = check(script(body), *options)
    assert (status, saved()["launches"]) == (1, 2)
    assert [(line[:4], line[-13:]) for line in out.splitlines()] == [
        ("[(5,", "imeout=7.0))]"),
        ("[(6,", "imeout=7.0))]"),
    ]


def test_a_worker_stops_the_whole_program_at_the_first_race(check):
    status, out, _ = check(script("in_worker(race); time.sleep(600); print()"), "--stop-at-first")
    assert (status, out) == (1, "")


@pytest.mark.parametrize(
    ("body", "gap"),
    [
        ("in_worker(lambda: launch(during=lambda: os._exit(0)))", "in the middle of a launch of k"),
        ("in_worker(ws.device, 'cuda:99')", "an error cut the work short in process"),
    ],
)
def test_a_worker_that_dies_is_a_gap(check, body, gap):
    status, _, err = check(script(f"launch()\n{body}"))
    assert status == 2
    assert gap in err


def test_a_process_that_goes_on_is_a_gap(check, monkeypatch):
    monkeypatch.setattr(job, "_IDLE_SECONDS", 0.1)
    status, out, err = check(script("launch(); print(subprocess.Popen(['sleep', '600']).pid)"))
    os.kill(int(out), signal.SIGKILL)
    os.waitpid(int(out), 0)
    assert status == 2
    assert f"process {int(out)} (sleep) was still running" in err


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("in_worker(fail_and_leave, how='spawn')", 3),
        ("in_worker(fail_and_handle, how='spawn')", 0),
        pytest.param("fail_and_leave()", 3, marks=pytest.mark.slow),
        pytest.param("fail_and_handle()", 0, marks=pytest.mark.slow),
        pytest.param("atexit.register(fail)", 3, marks=pytest.mark.slow),
        pytest.param("in_worker(fail, how='spawn')", 3, marks=pytest.mark.slow),
        pytest.param("in_worker(fail_and_die, how='spawn')", 3, marks=pytest.mark.slow),
        pytest.param("threading.Thread(target=fail_and_die).start()", 3, marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_failed_fails_the_run_unless_it_was_handled(check, dev, body, expected):
    status, _, err = check(script(body, REAL), "--allow-incomplete", device=dev.name)
    assert (status, saved()["complete"]) == (expected, not expected), err
    assert all("index 9 is out of range" in gap for gap in saved()["gaps"])


@pytest.mark.parametrize("start", ["in_worker({})", "threading.Thread(target={}).start()"])
def test_a_kernels_error_that_ends_a_worker_fails_the_run(check, start):
    body = "def die(): raise ws.KernelError('out of range')\nlaunch()\n" + start.format("die")
    assert check(script(body)).status == 3


def test_a_child_that_imports_only_another_library_joins(check, tmp_path):
    (tmp_path / "cupy.py").write_text(
        "class RawKernel:\n    def __call__(self): pass\nclass ElementwiseKernel:\n    __call__ = 0"
    )
    text = "import cupy; print(cupy.RawKernel.__call__.__module__)"
    status, out, _ = check(script(f"launch(); python({text!r}).wait()"))
    assert (status, out) == (0, "warpstore.checker.adapters.cupy_launches\n")


def test_a_library_that_a_child_cannot_patch_is_a_gap(check, tmp_path):
    (tmp_path / "cupy.py").touch()
    status, _, err = check(script("launch(); python('import cupy, os; os._exit(0)').wait()"))
    assert status == 2
    assert "launches by this cupy cannot be seen" in err


def test_other_children_import_nothing_and_keep_their_sitecustomize(check, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    text = "import sys; print(sys.modules['sitecustomize'].mine, 'warpstore' in sys.modules)"
    assert check(script(f"launch(); python({text!r}).wait()"))[:2] == (0, "1 False\n")


def test_an_installed_command_is_found_and_run_as_a_script(check, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    tool = tmp_path / "bin/tool"
    tool.write_text(
        f"#!{sys.executable}\n"
        "import os, scripted; scripted.race(); print(os.getenv('WARPSTORE_PROGRAM_SOCKET'))"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    assert check("tool")[:2] == (1, "None\n")


@pytest.mark.slow
def test_torchrun(check, cpu):
    pytest.importorskip("torch")
    body = "race() if os.environ['RANK'] == '1' else launch()"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    status, _, err = check("torchrun", "--", *rendezvous, "--nproc-per-node=2", script(body, REAL))
    assert (status, saved()["launches"], saved()["gaps"]) == (1, 2, []), err
    assert saved()["findings"][0]["process"] == "rank 1"


@pytest.mark.slow
def test_pytorchs_workers(check, cpu):
    pytest.importorskip("torch")
    definitions = f"""{REAL}
import torch
def of_rank(rank): launch()
def collate(batch): race(); return batch"""
    body = """
torch.multiprocessing.spawn(of_rank, nprocs=2)
list(torch.utils.data.DataLoader(range(3), num_workers=2, collate_fn=collate))"""
    status, _, err = check(script(body, definitions))
    assert (status, saved()["launches"], saved()["gaps"]) == (1, 5, []), err
