"""The page cache under the checker."""

import shutil

import numpy as np
import pytest
from checking import Case, assert_clean
from logs import PLAYER
from support import pick, same_bytes, saved

import warpstore as ws
from warpstore.checker.analysis.flow import instructions
from warpstore.checker.instrument import library
from warpstore.compiler.cuda_cpp import INCLUDE_DIR
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.sources import load
from warpstore.ptx.parser import parse
from warpstore.runtime.kernel import loaded, own_kernel

pytestmark = pytest.mark.slow

PAGE = 512
WORDS = PAGE // 4


def test_elements_and_gathers_under_eviction(dev, miss_path, cache, path):
    data = saved(path, (64, WORDS // 4))
    x, rows = cache.open(path), np.random.default_rng(0).integers(64, size=128)
    with ws.check(raises=False) as report:
        picked = pick(x, rows * 32)
        assert same_bytes(x[rows], data[rows])
    assert_clean(report)
    assert same_bytes(picked, data[rows, 0])
    assert x.stats().evictions


def test_rows_that_go_past_the_cache(dev, miss_path, cache, path):
    data = saved(path, (4096, 4))
    rows = np.random.default_rng(0).integers(4096, size=512)
    with ws.check(raises=False) as report:
        assert same_bytes(cache.open(path)[rows], data[rows])
    assert_clean(report)


def test_hot_rows_under_eviction(dev, miss_path, cache, path):
    data, random = saved(path, (2048, 16)), np.random.default_rng(0)
    x = cache.open(path)
    with ws.check(raises=False) as report:
        for count in (300, 90, 300, 90):  # if it is pinned, with a miss list and sorted by block
            rows = random.integers(40, size=count) ** 2
            assert same_bytes(x[rows], data[rows])
            assert same_bytes(x[count : count + 16], data[count : count + 16])
    assert_clean(report)
    assert x.stats().evictions
    assert x.stats().hits > 100


def test_a_search_under_eviction(dev, miss_path, cache, tmp_path):
    graph = load("rmat:7", tmp_path, undirected=True)
    edges, source = graph.neighbours.open(cache), graph.first_with_edges()
    expected = bfs(graph.offsets, dev.asarray(graph.neighbours.read()), source, dev).values
    with ws.check(raises=False) as report:
        assert np.array_equal(bfs(graph.offsets, edges, source, dev).values, expected)
    assert_clean(report)
    assert edges.stats().evictions


READING = f"""
#include <warpstore.cuh>
extern "C" __global__ void k(ws::Array<const unsigned> x, unsigned* out) {{
  unsigned* own = out + blockIdx.x * {WORDS};
  for (int turn = 0; turn < 6; ++turn) {{
    x.read((blockIdx.x * 5 + turn * 3) % 16 * {WORDS}, {WORDS}, own);
    auto pinned = x.pin((blockIdx.x + turn) % 16 * {WORDS});
    own[threadIdx.x] += pinned[threadIdx.x];
  }}
}}"""


def test_no_ticket_is_taken_at_a_generic_address(dev):
    """An H100 can give such a ticket twice: see take_ticket(). The log would lose a record."""
    kernels = dev.compile(READING, "k"), own_kernel(dev, PLAYER, "play")
    hooks = library._library(library._HOOKS, 0)
    for module in (hooks, *(parse(loaded(each).compiled.ptx) for each in kernels)):
        code = (each for function in module.definitions.values() for each in instructions(function))
        adds = [set(e.modifiers) for e in code if e.opcode == "atom" and "add" in e.modifiers]
        wide = [each for each in adds if "u64" in each]
        assert wide
        assert all("global" in each for each in wide)


@pytest.mark.parametrize("weakened", [False, True])
def test_a_weaker_release_is_found(dev, cache, path, tmp_path, weakened):
    headers = shutil.copytree(INCLUDE_DIR, tmp_path / "include")
    slots = headers / "warpstore" / "slots.cuh"
    release = "void unreference() { add_release("
    assert release in slots.read_text()
    slots.write_text(slots.read_text().replace(release, release.replace("release", "relaxed")))
    reading = dev.compile(READING, "k", include_dirs=[headers] * weakened)
    saved(path, 16 * WORDS)
    with ws.check(raises=False) as report:
        x = cache.open(path)
        # The checker sees the run that happened, and a GPU's may not have the race.
        for _ in range(1 if dev.name == "cpu" else 8):
            reading.launch(3, 32, x, dev.zeros(3 * WORDS, "uint32"))
    assert report.complete
    assert {each.kind for each in report.findings} == ({"missing-release"} if weakened else set())


def test_meeting_in_the_cache_orders_nothing_of_the_users(dev, cache, path):
    """Block 1 takes its reference after block 0 has let go of one, and evicts the page."""
    body = f"""
    if (B == 0) {{
      data[1] = 1;  // RACE
      WS_DETAIL_MARK(writes, unsigned, *reinterpret_cast<void**>(&x), 40, 4);
      {{ auto pinned = x.pin(0); }}
      if (fixed) __threadfence();
      atomicExch(data, 1);
    }} else {{
      while (!relaxed(data)) {{}}
      if (fixed) __threadfence();
      for (int page = 0; page < 16; ++page) auto pinned = x.pin(page * {WORDS});
      data[2] = data[1];  // RACE
      data[3] = x[9] + x[10] + x[11];
    }}"""
    parameters = "ws::Array<const unsigned> x, int* data, int fixed"
    case = Case(dev, body, headers=["warpstore.cuh"], parameters=parameters)
    saved(path, 16 * WORDS)
    x, reports = cache.open(path), []
    for fixed in (0, 1):
        with ws.check(raises=False) as report:
            case.kernel.launch(2, 1, x, dev.zeros(4, "int32"), fixed)
        reports.append(report)
    in_memory, in_array = sorted(reports[0].findings, key=lambda each: each.offset)
    assert {each.line for each in in_memory.accesses} == case.marked
    assert (in_array.buffer, in_array.offset, in_array.count) == (repr(x), 40, 1)
    assert {each.file for each in in_array.accesses} == {"k.cu"}
    assert x.stats().evictions
    assert_clean(reports[1])
