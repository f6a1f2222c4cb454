"""A store that has lost acknowledged batches, or its files, says so."""

import errno
import os
import shutil
import tarfile
import threading
import warnings
from pathlib import Path

import pytest
from stores import ERASE, PUT, create, fill, items, play, reopen, stored
from support import run_script

import warpstore as ws
from warpstore.io.datafile import DataFile
from warpstore.log.format import BLOCK, FRAMES_START
from warpstore.store import inspection

NAMES = "log", "keys", "rows"
PRELUDE = """
import contextlib, os, sys, numpy as np, warpstore as ws
from stores import *
dev, path = ws.device(), Path(sys.argv[1])
"""


@pytest.fixture
def path(folder_in_memory):
    return folder_in_memory / "store"


def images_of(path):
    return {name: (path / name).read_bytes() for name in NAMES}


def laid_out(folder, images):
    folder.mkdir(exist_ok=True)
    for name, image in images.items():
        (folder / name).write_bytes(image)
    return folder


@pytest.fixture
def history(store, path):
    """The files as a kill after each batch would leave them, and then closed."""
    images = [images_of(path)]
    for tag in range(4):
        with store.batch(tag=tag):
            fill(store, range(200 * tag, 200 * tag + 200), tag) if tag < 3 else store.erase([7])
        images.append(images_of(path))
    store.close()
    return [*images, images_of(path)]


def assert_refused(path, dev, images, message):
    laid_out(path, images)
    for call in (lambda: reopen(path, dev), lambda: stored(path)):
        with pytest.raises(ws.CorruptionError, match=message):
            call()
    assert images_of(path) == images


def test_a_killed_stores_log_that_is_cut_or_zeroed_is_refused(history, path, dev):
    killed, end = history[-2], len(history[-1]["log"])
    for size in (*range(FRAMES_START, end, BLOCK), end - 8):
        cut = killed["log"][:size]
        assert_refused(path, dev, killed | {"log": cut}, "cut short")
        zeroed = cut.ljust(len(killed["log"]), b"\0")
        assert_refused(path, dev, killed | {"log": zeroed}, "not intact")


@pytest.mark.parametrize("last", [-2, -1], ids=["killed", "closed"])
def test_an_older_copy_of_one_file_is_refused(history, path, dev, last):
    for older in history[:4]:
        assert_refused(path, dev, history[last] | {"log": older["log"]}, "older than 'keys'")
    for name in ("keys", "rows"):
        for older in history[:3]:
            assert_refused(path, dev, history[last] | {name: older[name]}, f"in '{name}'")


def test_calls_that_write_nothing_change_no_byte(history, path, dev):
    """The rows and frames of a batch that was never acknowledged are there for a repair."""
    before, after = history[2:4]
    torn = before["log"][:FRAMES_START] + after["log"][FRAMES_START:].replace(b"i\2", b"i\3")
    images = {"log": torn, "keys": after["keys"][:-BLOCK], "rows": after["rows"]}
    with reopen(laid_out(path, images), dev) as store:
        wanted = items(store)
        assert (store.tag, len(wanted)) == (1, 400)
        store.commit(), store.erase([999]), fill(store, [])
        with store.batch(tag=1):
            store.get([1])
        with pytest.raises(KeyError), store.batch(tag=2):  # noqa: PT012
            store.erase([1])
            raise KeyError
    assert images_of(path) == images
    with reopen(path, dev) as store:
        wanted |= fill(store, [999])
    assert stored(path)[0] == wanted
    assert (path / "rows").stat().st_size < len(after["rows"])


def test_a_store_with_no_commit_counter_is_not_called_intact_if_its_log_may_be_cut(path, dev):
    """Its writer kept no marks either, so a failed commit could have left the same files."""
    with tarfile.open(Path(__file__).with_name("version1.tar.xz")) as archive:
        images = {name: archive.extractfile(f"crashed/{name}").read() for name in NAMES}

    def state():
        return dict(inspection.describe(str(path), lambda *progress: None))["state"]

    with warnings.catch_warnings(action="error"):
        reopen(laid_out(path, images), dev).close()
    assert state() == "intact; left by a crash"
    for size in (11 * BLOCK, 11 * BLOCK + 100):
        laid_out(path, cut := images | {"log": images["log"][:size]})
        assert "may have been cut short" in state()
        assert "intact" not in state()
        with pytest.warns(RuntimeWarning, match="may have been cut short"):
            reopen(path, dev).close()
        assert images_of(path) == cut


def test_a_store_with_a_commit_counter_is_intact_after_a_kill_in_its_first_batch(store, path):
    with store.batch():
        fill(store, range(600))
        copy = laid_out(path.with_name("copy"), images_of(path))
    assert ("state", "intact; left by a crash") in inspection.describe(str(copy), lambda *_: None)


def test_room_at_the_end_of_the_rows_is_no_sign_of_a_cut_log(dev, path):
    with create(path, dev, (1024,)) as store:
        fill(store, range(40))
        images = images_of(path)
    assert len(images["rows"]) > 40 * 4096
    images["keys"] = bytes(len(images["keys"]))  # its commit counter was torn
    images["log"] = images["log"].rstrip(b"\0")
    images["log"] += bytes(-len(images["log"]) % BLOCK)
    copy = laid_out(path.with_name("copy"), images)
    assert ("state", "intact; left by a crash") in inspection.describe(str(copy), lambda *_: None)


def test_the_commit_counter_takes_no_sync(store, path, system):
    fill(store, [1])
    synced = []
    system.replace("fdatasync", lambda real, file: synced.append(os.fstat(file).st_ino) or 0)
    fill(store, [2])
    assert synced == [(path / name).stat().st_ino for name in ("rows", "log")]


def test_an_old_stores_files_beside_the_log_that_replaced_it(history, path, dev):
    create(path, dev, overwrite=True).close()
    assert stored(laid_out(path, history[-1] | {"log": images_of(path)["log"]}))[0] == {}


def test_a_power_cut_after_a_store_is_replaced_twice(history, path, dev, monkeypatch):
    """Until `keys` is synced, the disk may keep the first store's commit counter."""

    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), (path / "keys").stat()):
            synced["keys"] = (path / "keys").read_bytes()

    synced = dict(history[-1])
    monkeypatch.setattr(os, "fsync", fsync)
    for _ in range(2):
        create(path, dev, overwrite=True).close()
    assert stored(laid_out(path, synced | {"log": images_of(path)["log"]}))[0] == {}


def delete(file):
    file.unlink()


def replace(file):
    os.link(file, file.parent.with_name("backup"))
    shutil.copy(file, file.with_name("copy")).replace(file)


def hide_as_nfs_does(file):
    file.rename(file.with_name(".nfs000000000123abcd00000001"))


@pytest.mark.parametrize("harm", [delete, replace, hide_as_nfs_does])
@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_acknowledged_once_a_file_is_gone(store, path, name, harm):
    fill(store, [1])
    harm(path / name)
    writes = lambda: fill(store, [2]), lambda: store.erase([1]), store.commit, store.compact
    for call in (*writes, store.close):
        with pytest.raises(ws.StorageError, match="deleted or replaced while open") as caught:
            call()
        assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(path / name))


def test_a_store_that_is_replaced_during_a_commit_does_not_go_on_in_the_copy(store, path, system):
    def fdatasync(real, descriptor):
        if os.path.samestat(os.fstat(descriptor), log) and copy.exists():
            shutil.rmtree(path)
            copy.rename(path)
        return 0

    wanted, log = fill(store, [1]), (path / "log").stat()
    copy = shutil.copytree(path, path.with_name("copy"))
    system.replace("fdatasync", fdatasync)
    for call in (lambda: fill(store, [2]), lambda: fill(store, [3]), store.close):
        with pytest.raises(ws.StorageError, match="deleted or replaced"):
            call()
    assert stored(path)[0] == wanted


def test_a_store_that_is_moved_goes_on_even_after_a_failed_commit(store, path, dev, system):
    wanted = fill(store, [1])
    moved = path.rename(path.with_name("moved"))
    create(path, dev).close()
    wanted |= fill(store, [2])
    (last := path.with_name("last")).mkdir()
    for name in NAMES:
        (moved / name).rename(last / name)
    system.fail("pwrite", errno.EIO, last / "log")
    with pytest.raises(ws.StorageError, match="Input/output"):
        fill(store, [3])
    system.restore()
    wanted |= fill(store, [4])
    store.close()
    assert (stored(last)[0], stored(path)[0]) == (wanted, {})


def test_a_store_that_cannot_be_written_is_read(history, path, dev, monkeypatch):
    def refusing(file, flags):
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(file, flags)

    real = DataFile.reopen
    monkeypatch.setattr(DataFile, "reopen", refusing)
    with pytest.raises(OSError, match="mode='r'"):
        reopen(laid_out(path, history[-2]), dev)
    with reopen(path, dev, mode="r") as store:
        assert len(items(store)) == 599


def test_a_commit_that_discards_kernels_writes_says_that_they_were_lost(store, system):
    play(store, PUT, [1])
    system.fail("pwrite", errno.ENOSPC)
    with pytest.raises(ws.StorageError, match="were lost"):
        store.commit()


def test_close_raises_if_another_threads_batch_took_its_kernels_writes_along(store):
    def fail():
        with pytest.raises(KeyError), store.batch():  # noqa: PT012
            begun.set(), launched.wait()
            play(store, ERASE, [1])
            raise KeyError

    begun, launched, thread = threading.Event(), threading.Event(), threading.Thread(target=fail)
    thread.start(), begun.wait()
    play(store, PUT, [2])
    launched.set(), thread.join()
    with pytest.raises(ws.Error, match="were lost"):
        store.close()


@pytest.mark.parametrize("name", ["commit", "close"])
def test_writes_that_a_dropped_generator_took_along_are_reported(store, name):
    def steps():
        with store.batch():
            yield

    next(suspended := steps())
    fill(store, [1])
    with pytest.warns(RuntimeWarning):
        suspended.close()
    with pytest.raises(ws.Error, match="were lost"):
        getattr(store, name)()


def test_exit_inside_a_batch_reports_its_writes(cpu, path):
    script = """
store = create(path, dev)
(stack := contextlib.ExitStack()).enter_context(store.batch())
fill(store, [1])
"""
    assert "closed inside a batch" in run_script(PRELUDE + script, cpu, path).stderr


def test_a_forked_reader_keeps_writers_out_and_notices_one_that_came_first(cpu, path):
    script = """
def child(store, first_use):
    wait, go = os.pipe()
    if not os.fork():
        os.read(wait, 1)
        try:
            print(len(items(store)))
            reopen(path, dev)
        except ws.StorageError as error:
            print(error.strerror[:22], flush=True)
        os._exit(0)
    store.close()
    first_use()
    os.write(go, b"1"), os.wait()

def write():
    with reopen(path, dev) as store:
        fill(store, [1], seed=1)

with create(path, dev) as store:
    items(store), fill(store, range(9)), items(store)
child(reopen(path, dev, mode="r"), lambda: None)
child(reopen(path, dev, mode="r"), write)
"""
    done = run_script(PRELUDE + script, cpu, path)
    lines = ["9", "it is open for reading", "the store was changed "]
    assert (done.stdout.splitlines(), done.stderr) == (lines, "")
