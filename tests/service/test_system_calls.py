"""Each system call of a writer's life fails in turn. That gives an error, and no wrong data."""

import errno
import itertools
import shutil

import numpy as np
import pytest
from support import same_bytes
from system import CALLS, PYTHON_CALLS, Trap, holdings, members, need_io_uring

import warpstore as ws

DATA = np.arange(1, 1 + 3 * 700, dtype="uint32").reshape(3, 700)
VERSIONS = [0 * DATA, DATA, ~DATA, ~DATA + 5]
# Another way gives the same result: a second replica, a plain call, or closing for unlocking.
MAY_BE_SURVIVED = {"pread", "io_uring_enter", "os.fstat", "fcntl.flock"}


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


def life(dev, paths, layout, io, overwrite):
    """Yields each time that one more of VERSIONS is known to be on the disk."""
    with ws.Cache("32KiB", io=io, device=dev) as cache:
        y = cache.create(paths, DATA.shape, "uint32", layout=layout, overwrite=overwrite)
        yield
        y[:] = VERSIONS[1]
        y.flush()
        yield
        y[:] = VERSIONS[2]
        y.close()
        yield
        y = cache.open(paths, mode="r+")
        assert same_bytes(y[:], VERSIONS[2])
        y.add_at(slice(None), 5)
    yield


def check(cache, paths, layout, durable):
    """What was acknowledged is there, or else what was being written over it."""
    with cache.open(paths, mode="r+") as y:
        seen = y[:].numpy()
    assert (seen == np.array(VERSIONS[durable - 1 : durable + 1])).any(axis=0).all()
    if layout == "replicate":
        assert all(np.array_equal(np.load(each), seen) for each in paths)


@pytest.mark.parametrize("call", [*CALLS, *PYTHON_CALLS])
@pytest.mark.parametrize("layout", [None, "stripe", "replicate"])
def test_each_call_fails_in_turn(dev, system, disk, monkeypatch, layout, call):
    if call == "io_uring_enter":
        need_io_uring()
    io = "direct" if call == "io_uring_enter" else "auto"
    system.forbid_mappings()
    paths, trap = members(disk.folder, layout), Trap()
    # A stripe set is made over an old file, and the others where there is none.
    old = {"0.npy": b"old"} if layout == "stripe" or call == "os.replace" else {}
    trap.set_in(call, system, disk, monkeypatch)
    before = holdings()
    for number in itertools.count():
        for name, data in old.items():
            (disk.folder / name).write_bytes(data)
        disk.settle()
        trap.arm(number)
        durable, error = 0, None
        try:
            for _ in life(dev, paths, layout, io, bool(old)):
                durable += 1
        except ws.StorageError as caught:
            error = caught.errno, caught.filename
        sprung = trap.sprung
        trap.arm(None)

        assert holdings() <= before
        if error:
            assert sprung
            assert error[0] == errno.EIO
            assert error[1].startswith(str(disk.folder))
            assert ".warpstore" not in error[1]
        else:
            assert not sprung or call in MAY_BE_SURVIVED
        left = {each.name: each.read_bytes() for each in disk.folder.iterdir()}
        if durable:
            assert set(left) == ({"0.npy", "1.npy"} if layout else {"0.npy"})
            after = disk.crash()
            with ws.Cache("32KiB", device=dev) as cache:
                for folder in (after, disk.folder):
                    check(cache, members(folder, layout), layout, durable)
            shutil.rmtree(after)
        else:
            assert left == old
        for name in left:
            (disk.folder / name).unlink()
        if not sprung:
            break
    assert number > 0


def test_short_and_interrupted_writes_are_continued(served, system, path):
    calls = itertools.count()

    def stumble(real, descriptor, source, nbytes, position):
        if next(calls) % 3 == 0:
            return -errno.EINTR
        return real(descriptor, source, min(nbytes, 1000), position)

    system.replace("pwrite", stumble)
    with ws.Cache("32KiB", device=served) as cache:
        cache.create(path, DATA.shape, "uint32")[:] = DATA
    assert np.array_equal(np.load(path), DATA)
