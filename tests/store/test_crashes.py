"""A power cut at every call that changes a file, and a failure of every call."""

import ctypes
import errno
import os
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from power import Event, Medium
from stores import PUT, create, fill, folder_bytes, items, noise, play, reopen, stored
from system import Trap, holdings

import warpstore as ws
from warpstore.log import writer
from warpstore.store import tags

NAMES = "log", "keys", "rows"


@pytest.fixture
def path(folder_in_memory, monkeypatch, small_segments):
    monkeypatch.setattr(writer, "SLACK", 16 << 10)
    return folder_in_memory / "store"


def record(system, note):
    """Events with the names of their files. Syncs are only recorded."""
    events, lock = [], threading.Lock()

    def add(descriptor, *fields):
        with lock:
            name = Path(f"/proc/self/fd/{descriptor}").readlink().name
            events.append((name, Event(*fields)._replace(note=note())))
        return 0

    def pwrite(real, descriptor, memory, nbytes, position):
        add(descriptor, "pwrite", position, ctypes.string_at(memory, min(nbytes, 1 << 16)))
        return real(descriptor, memory, nbytes, position)

    system.replace("pwrite", pwrite)
    system.replace("ftruncate", lambda real, fd, size: add(fd, "ftruncate", size) or real(fd, size))
    system.replace("fdatasync", lambda real, descriptor: add(descriptor, "fdatasync"))
    return events


def media_of(path):
    return {name: Medium((path / name).read_bytes()) for name in NAMES}


def laid_out(folder, images):
    folder.mkdir(exist_ok=True)
    for name, image in images.items():
        (folder / name).write_bytes(image)
    return folder


def cuts(media, events, rng):
    """Before each event and after the last: what was promised, and what the disk may hold."""
    for name, event in [*events, (None, events[-1][1]._replace(note=None))]:
        choices = {name: list(medium.outcomes(rng)) for name, medium in media.items()}
        # The worst for a log that runs ahead of its rows, and for rows that run ahead of their log.
        for ahead in ({"log"}, {"keys", "rows"}):
            yield event.note, {n: m.cached() if n in ahead else m.synced for n, m in media.items()}
        if any(medium.pending for medium in media.values()):
            yield event.note, {n: each[rng.integers(len(each))] for n, each in choices.items()}
        if name:
            media[name] = media[name].after(event)


def steps(store):
    """Every kind of write, with enough overwriting that segments are compacted and reused."""
    rng = np.random.default_rng(0)

    def several(tag):
        with store.batch(tag=tag):
            fill(store, rng.integers(0, 150, 50), tag)
            store.add_at(rng.integers(0, 150, 9), noise(store, 9))
            store.erase(rng.integers(0, 150, 9))

    def abandoned():
        with pytest.raises(KeyError), store.batch(tag=-1):  # noqa: PT012
            fill(store, range(100), 77)
            raise KeyError

    def from_a_kernel():
        play(store, PUT, range(140, 170))
        store.commit(tag="kernel")

    yield lambda: fill(store, range(150))
    yield from (lambda tag=tag: several(tag) for tag in range(1, 6))
    yield from (abandoned, from_a_kernel, lambda: store.erase(np.arange(20, 150)), store.compact)


def test_a_power_cut_at_any_call_leaves_whole_batches_and_every_acknowledged_one(dev, path, system):
    create(path, dev, (64,)).close()
    media, states = media_of(path), [({}, b"")]
    events = record(system, lambda: len(states) - 1)
    with reopen(path, dev) as store:
        for step in steps(store):
            step()
            states.append((items(store), tags.encode(store.tag)))
    system.restore()
    seen, rng = set(), np.random.default_rng(0)
    for acknowledged, images in cuts(media, events, rng):
        possible = states[-1:] if acknowledged is None else states[acknowledged:][:2]
        found = stored(laid_out(path.with_name("cut"), images))
        assert found in possible
        seen.add(states.index(found))
    assert seen == set(map(states.index, states))
    assert sum(event.call == "ftruncate" and name == "rows" for name, event in events) > 5


def test_a_power_cut_after_recovering_from_a_kill(dev, path, system):
    """The killed erase is whole but not synced, so its rows' pages are not free yet."""
    with create(path, dev, (64,)) as store:
        before = fill(store, range(200))
        media, events = media_of(path), record(system, lambda: 0)
        store.erase(np.arange(200))
    for name, event in events[: [each.call for _, each in events].index("fdatasync")]:
        media[name] = media[name].after(event)
    laid_out(path, {name: medium.cached() for name, medium in media.items()})
    events = record(system, lambda: 0)
    with reopen(path, dev) as store:
        assert not len(store)
        after = fill(store, range(100), seed=1)
    system.restore()
    for _, images in cuts(media, events, np.random.default_rng(0)):
        assert stored(laid_out(path.with_name("cut"), images))[0] in (before, {}, after)


def test_nothing_is_cut_on_the_word_of_a_log_that_cannot_be_synced(dev, path, system):
    with create(path, dev) as store:
        fill(store, range(600))
        store.erase(np.arange(300, 600))
        copy = shutil.copytree(path, path.with_name("copy"))
    system.fail("fdatasync", errno.EIO)
    with reopen(copy, dev) as store:
        with pytest.raises(ws.StorageError):
            store.compact()
        assert len(items(store)) == 300
    assert (copy / "rows").stat().st_size >= 600 * 64


@pytest.mark.parametrize("call", ["pwrite", "fdatasync", "ftruncate"])
def test_a_failure_of_any_call_fails_that_batch_alone(dev, path, system, call):
    trap, failures = Trap(), 0
    with create(path, dev, (64,)) as store:
        wanted, rng = fill(store, range(150)), np.random.default_rng(0)
        system.replace(call, lambda real, *rest: -errno.EIO if trap.springs() else real(*rest))
        for number in [*range(12)] * 2:
            trap.arm(number)
            with warnings.catch_warnings(action="ignore"):
                try:
                    wanted |= fill(store, rng.integers(0, 150, 90), seed=number)
                    store.erase([]) if number % 3 else store.compact()
                except ws.StorageError:
                    assert trap.sprung
                    failures += 1
            trap.arm(None)
            assert items(store) == wanted
    assert stored(path)[0] == wanted
    assert failures >= 3


@pytest.fixture
def quota(system, path):
    """Writes fail once the folder's files would be larger than `quota[0]`."""
    limit = [np.inf]

    def pwrite(real, descriptor, memory, nbytes, position):
        growth = max(position + nbytes - os.fstat(descriptor).st_size, 0)
        is_full = folder_bytes(path) + growth > limit[0]
        return -errno.ENOSPC if is_full else real(descriptor, memory, nbytes, position)

    system.replace("pwrite", pwrite)
    return limit


def test_a_full_disk_fails_the_batch_and_leaves_room_to_erase(dev, path, quota):
    with create(path, dev) as store:
        wanted = fill(store, range(4000))
        store.compact()
        quota[0] = (before := folder_bytes(path)) + 20_000
        with store.batch(tag=0):  # the log has no room for zeros after it
            store.erase([0])
        with pytest.raises(ws.Error, match="all of the batch is discarded"), store.batch(tag=1):  # noqa: PT012
            store.erase([1])
            with pytest.raises(ws.StorageError) as caught:
                fill(store, range(2000), seed=1)
        assert (caught.value.errno, Path(caught.value.filename).parent) == (errno.ENOSPC, path)
        del wanted[0]
        assert (items(store), store.tag) == (wanted, 0)
        assert folder_bytes(path) <= before + 4096
        quota[0] = np.inf
        wanted |= fill(store, range(2000), seed=1)
    assert stored(path)[0] == wanted


def test_a_batch_stands_if_only_the_compaction_after_it_fails(dev, path, system):
    with create(path, dev) as store:
        fill(store, range(4000))
        system.fail("pwrite", errno.ENOSPC, path / "rows")
        with pytest.warns(RuntimeWarning, match="committed, but old rows keep their room"):
            store.erase(np.flatnonzero(np.arange(4000) % 8))
        assert len(items(store)) == 500


def test_a_write_that_fails_in_the_background_fails_its_batch(dev, path, system, monkeypatch):
    monkeypatch.setattr("warpstore.arrays.append_file._PIECE_BYTES", 8192)
    monkeypatch.setattr("warpstore.store.inputs.SMALL_BYTES", 0)
    with create(path, dev) as store:
        wanted = fill(store, range(999))
        system.fail("pwrite", errno.ENOSPC, path / "rows")
        with pytest.raises(ws.StorageError):
            fill(store, range(999), seed=1)
        assert items(store) == wanted


def test_a_commit_that_fails_early_discards_the_kernels_writes_too(dev, path, system):
    with create(path, dev) as store:
        play(store, PUT, [1])
        system.fail("pwrite", errno.ENOSPC)
        with pytest.raises(ws.StorageError):
            store.commit()
        system.restore()
        store.commit()
        assert not len(store)


def test_the_log_is_synced_before_the_first_row_and_after_an_undo(dev, path, system, monkeypatch):
    with create(path, dev) as store:
        events, synced = record(system, lambda: 0), []
        fill(store, [1])
        calls = [(name, event.call) for name, event in events]
        assert calls.index(("log", "fdatasync")) < calls.index(("rows", "pwrite"))
        system.fail("fdatasync", errno.EIO, path / "log")
        monkeypatch.setattr(
            os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino)
        )
        with pytest.raises(ws.StorageError):
            fill(store, [2])
        assert synced == [(path / "log").stat().st_ino]


def test_a_commit_that_cannot_be_undone_says_so(dev, path, system, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "read-only")

    with create(path, dev) as store:
        fill(store, [1])
        system.fail("fdatasync", errno.EIO, path / "log")
        monkeypatch.setattr(os, "ftruncate", refuse)
        with pytest.raises(ws.StorageError, match="may yet stand"):
            fill(store, [2])
        system.restore()
        monkeypatch.undo()
        # Or a caller who looks, and then tries again, would have the batch twice.
        assert len(store) == 2


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_power_cut_while_creating(dev, disk, overwrite):
    before = {}
    if overwrite:
        with create(disk.folder, dev, (3,)) as store:
            before = fill(store, range(9))
    disk.settle()
    disk.history.clear()
    create(disk.folder, dev, overwrite=overwrite).close()
    assert stored(disk.crash())[0] == {}
    for contents in [each for pair in list(disk.history) for each in pair]:
        if "log" in contents:
            assert stored(disk.crash(contents))[0] in (before, {})
        else:
            assert not overwrite
            create(disk.crash(contents), dev).close()


@pytest.mark.parametrize("call", ["pwrite", "fdatasync", "os.open", "os.fstat", "fcntl.flock"])
def test_a_create_that_fails_leaves_nothing(dev, tmp_path, system, disk, monkeypatch, call):
    trap, path = Trap(), tmp_path / "new"
    create(path, dev).close()
    trap.set_in(call, system, disk, monkeypatch)
    for number in range(99):
        shutil.rmtree(path, ignore_errors=True)
        before = holdings()
        trap.arm(number)
        try:
            create(path, dev).close()
        except OSError:
            assert not path.exists()
        sprung = trap.sprung
        trap.arm(None)
        assert not holdings() - before
        if not sprung:
            break
    assert 1 < number < 98
