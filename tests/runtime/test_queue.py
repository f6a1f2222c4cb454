"""Everything that happens on a device goes through a queue, and past one observer."""

import ast
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import observing, saved

import warpstore as ws
from warpstore.runtime.buffer import address
from warpstore.runtime.kernel import LaunchCache, loaded
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.observer import Action
from warpstore.runtime.queue import queue_for

ADD = "__global__ void add(const int* a, int* b, int n) { b[threadIdx.x] += a[threadIdx.x] * n; }"
DEVICE_CALLS = {"allocate", "allocate_host", "pin", "upload", "download", "clear", "record"}


def places(spans):
    return [(span.address, span.nbytes) for span in spans]


def test_each_operation_says_what_it_reads_and_writes(dev):
    add, seen = dev.compile(ADD, "add"), []
    with observing(observe=seen.append):
        a, b = dev.asarray(np.arange(4, dtype="int32")), dev.zeros(4, "int32")
        add.launch(1, 4, a, b, 2)
        assert b.numpy().tolist() == [0, 2, 4, 6]
    of_a, of_b = (address(a), 16), (address(b), 16)
    moves = [each for each in seen if each.reads or each.writes]
    assert [each.action.name for each in moves] == [
        "ALLOCATE",
        "COPY",
        "ALLOCATE",
        "LAUNCH",
        "COPY",
    ]
    assert [places(each.writes) for each in moves[:4]] == [[of_a], [of_a], [of_b], [of_b]]
    assert [places(each.reads) for each in moves[3:]] == [[of_a, of_b], [of_b]]
    recorded = [each.event for each in seen if each.action is Action.RECORD]
    waited = [each.event for each in seen if each.action is Action.HOST_WAIT]
    assert waited
    assert all(each in recorded for each in waited)


def test_bookkeeping_kernels_are_observed_and_not_intercepted(dev, path):
    saved(path, (8, 4))
    seen, index = [], ws.SkipList(device=dev)
    with observing(observe=seen.append, intercept=None):
        index.insert(np.arange(5000), 1)  # a merge, which makes no launch for the user
    assert sum(each.action is Action.LAUNCH for each in seen) > 1


def test_a_container_is_written_only_through_a_view_that_can_write(cache, path):
    y, seen = cache.create(path, 8, "int32"), []
    with observing(observe=seen.append):
        y[:2] = 1
        y[:2]
    launches = [each for each in seen if each.action is Action.LAUNCH]
    assert [repr(y) in [span.name for span in each.writes] for each in launches] == [True, False]


def test_a_prepared_launch_repeats_with_new_arguments(dev):
    launch = PreparedLaunch(queue_for(dev), loaded(dev.compile(ADD, "add")), 1, 4)
    a, b = dev.asarray(np.arange(4, dtype="int32")), dev.zeros(4, "int32")
    for n in (1, 10, 100):
        launch((a, b, n))
    assert b.numpy().tolist() == [0, 111, 222, 333]


def test_launches_of_ever_new_sizes_are_not_all_kept(dev):
    queue, add = queue_for(dev), LaunchCache(loaded(dev.compile(ADD, "add")))
    for prepare in (
        lambda grid: queue.prepare("primitives/cast.convert", grid, 4),
        lambda grid: add.get(queue, grid, 4, 0, False),
    ):
        assert prepare(1) is prepare(1)
        kept = weakref.WeakSet(map(prepare, range(1, 2000)))
        assert len(kept) <= 256


def test_a_cached_launch_does_not_let_a_float_pass_for_a_grid(dev):
    add, a = dev.compile(ADD, "add"), dev.zeros(4, "int32")
    for good, bad in ((1, 1.0), ((1, 1), (1.0, 1))):
        add.launch(good, 4, a, a, 1)
        with pytest.raises(TypeError, match="a grid is an integer"):
            add.launch(bad, 4, a, a, 1)


def test_only_the_queue_and_its_launches_call_the_backend():
    package, callers = Path(ws.__file__).parent, set()
    for source in package.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            is_call = isinstance(node, ast.Attribute) and node.attr in DEVICE_CALLS
            if is_call and ast.unparse(node.value).endswith("backend"):
                callers.add(str(source.relative_to(package)))
    assert callers == {"runtime/queue.py", "runtime/launch.py", "runtime/capture.py"}
