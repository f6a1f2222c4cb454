"""The log's own code under the checker, and races on a log."""

import shutil

import numpy as np
import pytest
from checking import assert_clean
from logs import DURABILITIES, KINDS, Call, Script, contents, stored

import warpstore as ws
from warpstore.compiler.cuda_cpp import INCLUDE_DIR
from warpstore.service import ring_consumer

pytestmark = pytest.mark.slow

CHURN = """#include <warpstore.cuh>
extern "C" __global__ void k(ws::Log log, int turns) {
  for (int turn = 0, top; turn < turns; ++turn) {
    if (!log.append(turn) || !log.pop(top)) return;
  }
}"""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("durability", DURABILITIES)
def test_every_call_is_clean(dev, path, kind, durability):
    partitions, options = 3 if kind == "shared" else 40, {"kind": kind, "durability": durability}
    with ws.Log.create(path, partitions=partitions, capacity=300, device=dev, **options) as log:
        with ws.check(strict=True, raises=False) as report:
            Script.random(0, 8, 40).start(log, 2, 20)
            log.commit()
        assert stored(path) == contents(log)
    assert_clean(report)


def test_slots_that_are_used_again_are_clean(dev, path):
    with ws.Log.create(path, partitions=4, device=dev) as log, ws.check(raises=False) as report:
        dev.compile(CHURN, "k").launch(4, 1, log, 140)
        dev.synchronize()
        assert log._state.ring.answered > ring_consumer.SLOTS
    assert_clean(report)


def test_two_threads_on_one_partition_of_a_thread_log_race(dev, path):
    with ws.Log.create(path, partitions=2, durability="on_commit", device=dev) as log:
        with ws.check(raises=False) as report:
            Script(Call.APPEND, 8, np.zeros(2, int)).start(log, 2, 1)
        assert report.findings
        assert {each.file for found in report.findings for each in found.accesses} == {"play.cu"}


@pytest.mark.parametrize(
    ("strong", "weak"),
    [
        ("", ""),
        ("add_release(size", "add_relaxed(size"),
        ("store_release(top", "store_relaxed(top"),
    ],
)
def test_a_weaker_lock_is_found(dev, path, tmp_path, strong, weak):
    headers = shutil.copytree(INCLUDE_DIR, tmp_path / "include")
    header = headers / "warpstore" / "partition_lock.cuh"
    assert strong in header.read_text()
    header.write_text(header.read_text().replace(strong, weak))
    kernel = dev.compile(CHURN, "k", include_dirs=[headers] * bool(strong))
    with ws.Log.create(
        path, partitions=1, kind="shared", durability="on_commit", device=dev
    ) as log:
        with ws.check(raises=False) as report:
            kernel.launch(8, 2, log, 4)
        assert bool(report.findings) == bool(strong)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_log_hands_over_the_users_data_but_a_commit_does_not(dev, path, kind):
    source = """#include <warpstore.cuh>
    extern "C" __global__ void k(ws::Log log, int* data, int is_shared) {
      int index = 1;
      if (blockIdx.x == 0) {
        data[index] = 7;
        if (log.append(index)) atomicExch(data, 1);
      } else {
        while (!atomicAdd(data, 0)) __nanosleep(1000);
        if (is_shared ? log.pop(index) : log.append(index)) data[2] = data[index];
      }
    }"""
    data = dev.zeros(3, "int32")
    with ws.Log.create(path, partitions=1 + (kind == "thread"), kind=kind, device=dev) as log:
        with ws.check(strict=True, raises=False) as report:
            dev.compile(source, "k").launch(2, 1, log, data, int(kind == "shared"))
        assert (data.numpy()[2], report.complete) == (7, True)
    assert bool(report.findings) == (kind == "thread")
