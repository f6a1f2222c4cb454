"""Living with other handlers of SIGBUS."""

import signal

import pytest
from support import run_script, saved

PROLOGUE = """
import faulthandler, os, resource, signal, sys, numpy as np, warpstore as ws
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def use():
    ws.Cache("64KiB").open(sys.argv[1])[0]
"""
FAULT = "m = np.load(sys.argv[1], mmap_mode='r'); os.truncate(sys.argv[1], 0); m.sum()"
SEND = "os.kill(os.getpid(), signal.SIGBUS)"


@pytest.mark.parametrize(
    ("script", "reported"),
    [
        (f"faulthandler.enable(); use(); {FAULT}", True),
        (f"faulthandler.enable(); use(); {SEND}", True),
        (f"use(); faulthandler.enable(); use(); {FAULT}", True),
        (f"faulthandler.enable(); use(); faulthandler.disable(); use(); {FAULT}", False),
    ],
    ids=["before", "sent", "after", "removed"],
)
def test_a_sigbus_that_is_not_ours_goes_where_it_would_have(cpu, path, script, reported):
    saved(path, (64, 1024))
    done = run_script(PROLOGUE + script, cpu, path)
    assert done.returncode == -signal.SIGBUS
    assert ("Bus error" in done.stderr) == reported


def test_a_handler_installed_after_ours_does_not_take_our_faults(cpu, path):
    saved(path, (64, 1024))
    script = """
x = ws.Cache("64KiB").open(sys.argv[1])
faulthandler.enable()
os.truncate(sys.argv[1], 0)
x[5].numpy()
"""
    done = run_script(PROLOGUE + script, cpu, path)
    assert done.returncode == 1
    assert "cut short" in done.stderr
