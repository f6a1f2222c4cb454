"""Direct I/O across a fork."""

import mmap
import re
from pathlib import Path

import numpy as np
import pytest
from support import run_script, saved
from system import has_direct

import warpstore as ws
from warpstore.io import datafile, file_table, job_queue


def is_wiped_on_fork(address):
    maps = Path("/proc/self/smaps").read_text()
    for begin, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps):
        if int(begin, 16) <= address < int(end, 16):
            return "wf" in flags.split()
    return False


def test_a_child_shares_no_page_that_direct_io_touches(dev, system, path):
    saved(path, (64, 1024))
    try:
        mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE).madvise(18)
    except OSError:
        pytest.skip("this kernel has no MADV_WIPEONFORK")
    if not has_direct(path):
        pytest.skip("this file system has no O_DIRECT")
    safe = []

    def note(real, descriptor, memory, *rest):
        if any(
            f.get(file_table.DIRECT_DESCRIPTOR) == descriptor for f in datafile._by_number.values()
        ):
            safe.append(is_wiped_on_fork(memory))
        return real(descriptor, memory, *rest)

    system.replace("pread", note)
    system.replace("pwrite", note)
    with ws.Store.create(path.with_name("store"), dtype="float32", shape=(4,), device=dev) as store:
        store.put(np.arange(3), np.ones((3, 4), "float32"))
    with ws.Log.create(path.with_name("log"), partitions=2, device=dev):
        pass
    ws.Log.open(path.with_name("log"), device=dev).close()
    assert set(safe) == {True}
    bounced = job_queue.JobQueue(np.zeros(16, np.int64), 1)
    bounced.close()
    assert is_wiped_on_fork(bounced._bounce_buffers.ctypes.data)


def test_a_parent_and_its_child_read_directly_at_once(cpu, path):
    saved(path, (256, 1024))
    script = """
import os, sys
import numpy as np
import warpstore as ws
data, x = np.load(sys.argv[1]), ws.Cache("32KiB", io="direct").open(sys.argv[1])
x[:20].numpy()
child = os.fork()
rows = np.arange(bool(child), 256, 2)
right = all(np.array_equal(x[rows].numpy(), data[rows]) for _ in range(3))
sys.exit(not right or (child and os.waitpid(child, 0)[1] > 0))
"""
    done = run_script(script, cpu, path)
    assert done.returncode == 0, done.stderr
