"""The room that a store takes, and what reopening reads."""

import fcntl
import os

import numpy as np
import pytest
from stores import create, fill, folder_bytes, items, reopen, stored
from system import has_direct

from warpstore.arrays import append_file
from warpstore.io import read_mode
from warpstore.log import writer
from warpstore.store import compaction
from warpstore.store.format import Geometry
from warpstore.store.manifest import Edit, Manifest, Tail


def data_bytes(path):
    return folder_bytes(path) - (path / "log").stat().st_size


@pytest.mark.parametrize("skew", [1, 6])
@pytest.mark.slow
def test_endless_overwriting_keeps_to_the_bound(store, path, skew):
    """With no slack at all, so that the 64 MiB do not hide a leak."""
    rng, wanted, sizes = np.random.default_rng(0), fill(store, range(3000)), []
    for seed in range(40):
        wanted |= fill(store, 3000 * rng.random(400) ** skew, seed)
        sizes.append(data_bytes(path))
    assert 1.5 * 3000 * 64 < max(sizes) <= (2 * 3000 + 400) * (64 + 32)
    assert items(store) == wanted


def test_erasing_gives_room_back(store, path):
    wanted = fill(store, range(8000))
    for remainder in range(1, 8):
        store.erase(np.arange(remainder, 8000, 8))
        assert data_bytes(path) <= 2 * len(store) * (64 + 32) + len(store) * (64 + 16)
    assert items(store) == {key: wanted[key] for key in range(0, 8000, 8)}


def test_the_log_shrinks_with_the_store(store, path, monkeypatch):
    monkeypatch.setattr(compaction, "LOG_SLACK", 40 << 10)
    for seed in range(9):
        fill(store, range(20000 if not seed else 10), seed)
    assert (path / "log").stat().st_size > 60 << 10
    store.erase(np.arange(1, 20000))
    assert (path / "log").stat().st_size <= 41 << 10


@pytest.mark.parametrize("row_bytes", [4, 64, 512, 4097, 65536])
@pytest.mark.parametrize("keys", [0, 10**6, 2 * 10**9])
def test_at_full_size_the_shares_add_up_to_the_bound(row_bytes, keys):
    manifest = Manifest(Geometry.new("uint8", row_bytes))
    manifest.size = keys
    segments = compaction.allowed_segments(manifest)
    taken = segments * manifest.geometry.segment_bytes + compaction.allowed_log_bytes(manifest)
    assert taken <= 2 * keys * (row_bytes + 32) + (64 << 20)
    assert segments * manifest.geometry.slots >= 1.9 * keys


def test_the_last_slots_are_kept_apart():
    manifest = Manifest(geometry := Geometry.new("uint32", ()))
    end = geometry.most_segments * geometry.slots
    manifest.apply(Edit([], [range(end - 3, end)], [np.array([end - 1], "u4")], Tail(), b""))
    assert (manifest.size, manifest.ends()) == (2, (end - 1, geometry.most_segments))


@pytest.mark.slow
def test_compaction_ends_where_padding_eats_what_it_gains(dev, path, small_segments):
    with create(path, dev, (257,), "uint8") as store:
        wanted, rng = fill(store, range(300)), np.random.default_rng(0)
        for seed in range(9):
            wanted |= fill(store, rng.integers(0, 300, 20), seed)
        assert items(store) == wanted


@pytest.mark.parametrize("live", [0, 5, 2500])
def test_compact_leaves_little_but_the_rows(dev, path, monkeypatch, live):
    monkeypatch.setattr("warpstore.store.format.SEGMENT_BYTES", 100_000)
    store = create(path, dev)
    wanted = fill(store, range(2 * live)) | fill(store, range(0, 2 * live + 2, 4), seed=1)
    for seed in range(6):
        wanted |= fill(store, [0], seed)
    store.erase([0, *range(live + 1, 2 * live + 2)])
    store.compact()
    assert folder_bytes(path) <= live * (64 + 12) * 1.05 + (32 << 10)
    store.close()
    assert stored(path)[0] == {key: wanted[key] for key in range(1, live + 1)}


@pytest.mark.slow
def test_reopening_reads_no_row_and_no_history(dev, path, small_segments, system, monkeypatch):
    monkeypatch.setattr(writer, "SLACK", 32 << 10)
    with create(path, dev, (256,)) as store:
        for seed in range(60):
            wanted = fill(store, range(200), seed)
    reads = []
    system.replace("pread", lambda real, *call: reads.append(real(*call)) or reads[-1])
    with reopen(path, dev, mode="r") as store:
        assert 200 * 12 < sum(reads) < 200 * 1024
        assert items(store) == wanted


def test_a_store_outgrows_its_mapping_and_reuses_pages_that_are_cached(store, monkeypatch):
    monkeypatch.setattr(append_file, "LEAST_REACH", 8192)
    wanted = {}
    for seed in range(12):
        wanted |= fill(store, range(min(50 << seed, 400)), seed)
        assert items(store) == wanted
    assert store._state.version().file._reach < 1 << 20


def test_a_store_larger_than_memory_goes_past_the_os_cache(dev, path, system, monkeypatch):
    with create(path, dev, (301,), "uint8") as store:
        wanted = fill(store, range(99))
    if not has_direct(path / "rows"):
        pytest.skip("this file system has no O_DIRECT")

    def pwrite(real, descriptor, *rest):
        if os.path.samestat(os.fstat(descriptor), (path / "rows").stat()):
            direct.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        return real(descriptor, *rest)

    direct = []
    system.replace("pwrite", pwrite)
    monkeypatch.setattr(read_mode, "memory_bytes", lambda: 1)
    monkeypatch.setattr(read_mode, "is_cached", lambda file: False)
    with reopen(path, dev) as store:
        for seed in range(1, 4):
            wanted |= fill(store, range(50, 200), seed)
            assert items(store) == wanted
    assert set(direct) == {os.O_DIRECT}
    assert stored(path)[0] == wanted
