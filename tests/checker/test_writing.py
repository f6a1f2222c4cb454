"""Arrays that are written, under the checker. The kernel is writing.cu."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from checking import assert_clean

import warpstore as ws
from warpstore.checker.analysis.program import Program
from warpstore.compiler.cuda_cpp import INCLUDE_DIR, compile_source
from warpstore.runtime.kernel import own_kernel

pytestmark = pytest.mark.slow

PAGE, PAGES = 512, 24
WORDS, DATA = PAGE // 4, 5
SOURCE = Path(__file__).with_name("writing.cu")
SCENES = ["pair", "ticket", "lock", "neighbours", "own_elements", "ranges"]
ACTIONS = ["load", "store", "read", "write", "add", "idle_max", "increment", "memory"]
RELEASES, ACQUIRES, BOTH = 1, 2, 3


class Stage:
    """`y` and `twin` are one file, opened twice."""

    def __init__(self, dev, cache, folder):
        self.dev, self.kernel = dev, own_kernel(dev, SOURCE, "k")
        self.path = folder / "y.npy"
        self.y = cache.create(self.path, PAGES * WORDS, "uint32")
        self.twin = cache.open(self.path, mode="r+")
        self.other = cache.create(folder / "other.npy", PAGES * PAGE, "uint8")
        self.memory = dev.zeros(8 * WORDS, "uint32")

    def run(self, scene, first="load", second="load", fences=0, *, grid=2, block=1):
        choices = SCENES.index(scene), ACTIONS.index(first), ACTIONS.index(second), fences
        with ws.check(raises=False, timeout=30) as report:
            self.kernel.launch(grid, block, self.y, self.twin, self.other, self.memory, *choices)
        return report

    def contents(self):
        self.y.flush()
        return np.load(self.path)


@pytest.fixture
def stage(dev, cache, tmp_path):
    return Stage(dev, cache, tmp_path)


def only(report, *names):
    """The report's one finding, which is between the lines with those names."""
    assert report.complete, str(report)
    assert [each.severity for each in report.findings] == ["error"], str(report)
    [finding] = report.findings
    assert {each.source.rpartition("// ")[2] for each in finding.accesses} == set(names)
    return finding


@pytest.mark.parametrize("atomic", ["add", "idle_max"])
@pytest.mark.parametrize("plain", ["load", "store", "read", "write"])
@pytest.mark.parametrize("step", [1, -1])
def test_an_atomic_races_with_a_plain_access_across_an_eviction(stage, atomic, plain, step):
    actions = (atomic, plain)[::step]
    finding = only(stage.run("pair", *actions), *actions)
    assert (finding.buffer, finding.offset) == (repr(stage.y), 4 * DATA)
    assert finding.accesses[actions.index(atomic)].op == "atomic"
    assert stage.y.stats().evictions == 2


@pytest.mark.parametrize("second", ["add", "idle_max"])
def test_atomics_do_not_race_with_each_other(stage, second):
    assert_clean(stage.run("pair", "add", second))


def test_a_lost_update_is_found_across_an_eviction_and_two_handles(stage):
    only(stage.run("pair", "increment", "increment"), "increment")
    stats = stage.y.stats()
    assert (stats.evictions, stats.misses) == (2, 4)
    assert stage.contents()[DATA] == 2


HANDOFFS = [
    ("pair", "memory", "memory", 2),
    ("pair", "store", "load", 2),
    ("ticket", "add", "store", 4),
    ("lock", "memory", "memory", 4),
    ("lock", "increment", "increment", 4),
]


@pytest.mark.parametrize(("scene", "first", "second", "grid"), HANDOFFS)
def test_fences_around_atomics_order_accesses(stage, scene, first, second, grid):
    assert_clean(stage.run(scene, first, second, BOTH, grid=grid))
    assert stage.y.stats().evictions


@pytest.mark.parametrize(("scene", "first", "second", "grid"), HANDOFFS)
@pytest.mark.parametrize(
    ("fences", "kind"), [(RELEASES, "missing-acquire"), (ACQUIRES, "missing-release")]
)
def test_a_missing_fence_is_named(stage, scene, first, second, grid, fences, kind):
    assert only(stage.run(scene, first, second, fences, grid=grid), first, second).kind == kind


def test_lanes_of_one_warp_share_a_lock(stage):
    assert_clean(stage.run("lock", "increment", "increment", BOTH, block=4))
    assert stage.contents()[DATA] == 8


def test_an_atomic_on_a_byte_leaves_its_neighbour_alone(stage):
    assert_clean(stage.run("neighbours", block=8))
    finding = only(stage.run("neighbours", "store", block=8), "read_byte", "add_byte")
    assert finding.buffer == repr(stage.other)


def test_elements_written_beside_flushes_and_prefetches(miss_path, stage):
    assert_clean(stage.run("own_elements", grid=3, block=4))
    assert stage.y.stats().evictions
    assert (stage.contents().reshape(PAGES, WORDS)[: PAGES // 2, :12] == 3).all()


def test_ranges_written_beside_a_scan(miss_path, stage):
    stage.memory = stage.dev.asarray(np.ones(8 * WORDS, "uint32"))
    assert_clean(stage.run("ranges", grid=2, block=4))
    assert stage.y.stats().evictions
    assert stage.contents().sum() == (PAGES - 2) * WORDS


FLUSHING = """
#include <warpstore.cuh>
extern "C" __global__ void k(ws::Array<unsigned> y, unsigned* steps) {
  if (blockIdx.x) {
    while (!atomicAdd(steps, 0)) {}
    y.flush(0, 1);
    atomicAdd(steps, 1);
  } else {
    auto pinned = y.pin(1);
    pinned.store(1, 1);
    atomicAdd(steps, 1);
    while (atomicAdd(steps, 0) < 2) {}
  }
}"""


def test_a_flush_that_copies_with_plain_loads_is_found(dev, cache, path, tmp_path):
    headers = shutil.copytree(INCLUDE_DIR, tmp_path / "include")
    copying = headers / "warpstore" / "copy.cuh"
    copying.write_text(copying.read_text().replace("load_relaxed(source)", "*source"))
    flushing = dev.compile(FLUSHING, "k", include_dirs=[headers])
    with ws.check(raises=False, timeout=30) as report:
        flushing.launch(2, 1, cache.create(path, WORDS, "uint32"), dev.zeros(1, "uint32"))
    [finding] = report.findings
    assert [each.op for each in finding.accesses] == ["atomic", "read"]
    assert Path(finding.accesses[1].file) == copying


def test_batches_under_eviction(dev, miss_path, cache, path):
    if dev.name == "cpu" and not os.environ.get("WARPSTORE_TEST_BATCHES"):
        pytest.skip("five more checked kernels take 30 s here; set WARPSTORE_TEST_BATCHES=1")
    y = cache.create(path, (32, 3 * WORDS // 2), "uint32")
    rows = np.random.default_rng(0).integers(32, size=24)
    expected = np.zeros(y.shape, "uint32")
    expected[rows] = 5
    np.add.at(expected, rows[::2], 1)
    with ws.check(raises=False, timeout=30) as report:
        y[rows] = 5
        y.prefetch(rows[:12])
        y.add_at(rows[::2], 1)
        y.flush()
    assert_clean(report)
    assert y.stats().evictions
    assert np.array_equal(np.load(path), expected)


def test_each_call_in_an_unrolled_loop_keeps_its_own_line():
    source = """#include <warpstore.cuh>
    __global__ void k(ws::Array<int> y) {
      _Pragma("unroll") for (int turn = 0; turn < 2; ++turn) {
        int old = y[turn];
        y.store(turn + 8, y[turn + 4]);
        y.atomic_add(turn, old);
        y.atomic_add(turn + 2, 1);
      }
    }"""
    program = Program(compile_source(source, "k", 90, [], {}, []))
    marks = [program.nodes[n] for n, site in program.sites.items() if site.space == "array"]
    assert sorted(program.origins.user_frame(n).line for n in marks) == sorted([4, 5, 5, 6, 7] * 2)


def test_keys_on_several_axes_are_clean(dev, cache, path):
    y = cache.create(path, (20, 50), "uint32")
    rows, columns = dev.asarray(np.array([3, 19, 3])), dev.asarray(np.array([7, 0, 7]))
    with ws.check(raises=False, timeout=60) as report:
        y[rows, columns] = 1
        y.add_at((rows, slice(None, None, 7)), 1)
        assert y[rows, columns].numpy().tolist() == [3, 2, 3]
    assert_clean(report)
