"""What the backend offers below the public interface: host memory, pollers and adopted memory."""

import ctypes
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import warpstore as ws
from warpstore.backends.cpu import jit
from warpstore.backends.cpu.address_space import AddressSpace
from warpstore.backends.cpu.backend import CpuBackend
from warpstore.backends.cpu.intervals import merged
from warpstore.backends.cpu.memory import Region
from warpstore.backends.protocol import Launch, Poller

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"

# Adds one to word 0, waits until word 1 is set, and adds that to word 2.
HANDSHAKE = f"""{HEADER}
.visible .entry handshake(.param .u64 words) {{
  .reg .u64 at; .reg .u32 answer; .reg .pred silent;
  ld.param.u64 at, [words];
  red.release.sys.add.u32 [at], 1;
wait:
  nanosleep.u32 100;
  ld.acquire.sys.u32 answer, [at+4];
  setp.eq.u32 silent, answer, 0;
  @silent bra wait;
  red.add.u32 [at+8], answer;
}}"""


def handshake(backend, address, pollers=()):
    launch = Launch((2, 1, 1), (48, 1, 1), [struct.pack("Q", address)], pollers=pollers)
    backend.load(HANDSHAKE, "handshake").launch(launch)


def words_of(memory):
    return (ctypes.c_uint32 * 3).from_address(memory.address)


def test_pollers_are_stepped_while_threads_wait():
    backend = CpuBackend()
    memory = backend.allocate(12, 0, zeroed=True)
    words = words_of(memory)

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
    def step(context):
        words[1] = context if words[0] == 96 else 0
        return 0

    handshake(backend, memory.address, [Poller(ctypes.cast(step, ctypes.c_void_p).value, 5)])
    assert words[2] == 96 * 5


def test_a_spin_on_host_memory_waits_for_a_slow_host_thread():
    backend = CpuBackend()
    memory = backend.allocate_host(12)
    words = words_of(memory)

    def answer():
        while words[0] < 96:
            time.sleep(0.001)
        # Longer than it takes to declare a deadlock.
        time.sleep(0.6)
        words[1] = 2

    threading.Thread(target=answer, daemon=True).start()
    handshake(backend, memory.address)
    assert words[2] == 96 * 2


def test_memory_adopted_as_read_only_is_not_written():
    backend, array = CpuBackend(), np.ones(3, "uint32")
    memory = backend.adopt(array.ctypes.data, array.nbytes, array, writable=False)
    with pytest.raises(ws.KernelError, match="which is read-only"):
        handshake(backend, memory.address)
    assert array.tolist() == [1, 1, 1]


def test_adopted_views_may_overlap():
    backend, array = CpuBackend(), np.ones(3, "uint32")
    views = [array, array[:1], array[1:2]]
    memories = [backend.adopt(v.ctypes.data, v.nbytes, v, writable=True) for v in views]
    handshake(backend, memories[0].address)
    assert array.tolist() == [97, 1, 97]


def test_a_launch_does_no_work_for_memory_that_has_not_changed():
    backend = CpuBackend()
    memory, function = backend.allocate(12, 0, zeroed=True), backend.load(HANDSHAKE, "handshake")
    words_of(memory)[1] = 1

    def calls_of_a_launch():
        calls, new = [], backend.allocate(1, 0, zeroed=False)
        sys.setprofile(lambda *event: calls.append(None))
        try:
            function.launch(Launch((1, 1, 1), (1, 1, 1), [struct.pack("Q", memory.address)]))
        finally:
            sys.setprofile(None)
        del new
        return len(calls)

    alone = min(calls_of_a_launch() for _ in range(3))
    others = [backend.allocate(1, 0, zeroed=False) for _ in range(2000)]
    assert min(calls_of_a_launch() for _ in range(3)) < alone + len(others) // 10


def test_memory_that_is_dropped_during_a_launch_lasts_until_its_end():
    backend, array = CpuBackend(), np.zeros(3, "uint32")
    address, alive, seen = array.ctypes.data, weakref.ref(array), []
    held = [backend.adopt(address, array.nbytes, array, writable=True)]
    del array

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
    def step(context):
        held.clear()
        seen.append(alive() is not None)
        ctypes.c_uint32.from_address(address + 4).value = 1
        return 0

    handshake(backend, address, [Poller(ctypes.cast(step, ctypes.c_void_p).value, 0)])
    assert set(seen) == {True}
    assert alive() is None
    with pytest.raises(ws.KernelError, match="out-of-bounds"):
        handshake(backend, address)


def test_the_index_follows_overlapping_regions_as_they_come_and_go():
    space, random, held = AddressSpace(), np.random.default_rng(0), []
    for turn in range(300):
        for _ in range(400 if turn == 150 else random.integers(4)):
            start, nbytes, writable, visible = random.integers([200, 12, 2, 2]).tolist()
            held.append(space.add(Region(start, nbytes, None, bool(writable), bool(visible))))
        held = [each for each in held if random.random() < 0.9]
        index, regions = space.index(deque()), space.regions()
        assert index.readable.bounds == merged(sorted(r.span for r in regions))
        assert index.writable.bounds == merged(sorted(r.span for r in regions if r.writable))
        visible = sorted(r.span for r in regions if r.host_visible)
        assert index.host_visible.bounds == merged(visible)


def test_launches_from_several_python_threads_take_turns():
    backend = CpuBackend()
    memory = backend.allocate(12, 0, zeroed=True)
    words_of(memory)[1] = 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: handshake(backend, memory.address), range(20)))
    assert list(words_of(memory)) == [20 * 96, 1, 20 * 96]


def test_allocations_are_aligned_and_limited():
    backend = CpuBackend()
    assert all(backend.allocate(n, 0, zeroed=False).address % 256 == 0 for n in (0, 1, 1 << 20))
    assert backend.allocate_host(1).address % 4096 == 0
    with pytest.raises(ws.CapacityError):
        backend.allocate(1 << 60, 0, zeroed=True)


def test_memory_that_lasts_until_exit_goes_quietly():
    script = """
import os, sys, warpstore as ws
cpu = ws.device("cpu")
os.kept = (cpu.zeros(1, "int32"),)
cpu.compile("__global__ void k(int* x) { *x = 1; }", "k").launch(1, 1, os.kept[0])
os.kept += tuple(sys.modules.values())"""
    source_root = Path(ws.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=source_root, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_memory_alone_imports_no_compiler():
    script = """
import sys
from warpstore.backends.cpu.backend import CpuBackend
CpuBackend().allocate(1 << 30, 0, zeroed=True)
print("llvmlite" in sys.modules, "numba" in sys.modules)"""
    source_root = Path(ws.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=source_root, text=True)
    assert output.split() == ["False", "False"]


def test_a_kernel_keeps_the_native_runtime_that_it_was_linked_with(cpu, monkeypatch):
    """Threads that load their first kernels together may each link one."""
    linked, link = [], jit.runtime.__wrapped__

    def link_another(part):
        linked.append(weakref.ref(library := link(part)))
        return library

    monkeypatch.setattr(jit, "runtime", link_another)
    kernel = cpu.compile("__global__ void set(int* out) { *out = 7; }", "set")
    assert linked
    assert all(each() for each in linked)
    kernel.launch(1, 1, out := cpu.zeros(1, "int32"))
    assert out.numpy()[0] == 7
