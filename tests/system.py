"""Stand-ins for the system calls on data files, and for the disk behind them."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from warpstore.io import datafile, file_table, uring

CALLS = {
    "pread": (file_table.PREAD, 4),
    "pwrite": (file_table.PWRITE, 4),
    "fdatasync": (file_table.FDATASYNC, 1),
    "io_uring_enter": (file_table.RING_ENTER, 7),
}
PYTHON_CALLS = {
    f"{module.__name__}.{name}": (module, name)
    for module, names in {
        os: "open fstat pread ftruncate link replace fsync dup2",
        fcntl: "flock",
    }.items()
    for name in names.split()
}
_OUR_MODULES = "warpstore.io", "warpstore.log", "pathlib"
_ALL_CALLS = CALLS | {"ftruncate": (file_table.FTRUNCATE, 2)}  # which only a log makes
_REAL = {name: file_table.get(word) for name, (word, _) in _ALL_CALLS.items()}
_callbacks = []  # for good, since a thread may still be in one


class System:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def replace(self, name, replacement):
        """`replacement(real, *arguments)` and `real(*arguments)` give a count or -errno."""
        word, count = _ALL_CALLS[name]
        prototype = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count), use_errno=True)

        def real(*arguments):
            result = ctypes.c_int32(prototype(_REAL[name])(*arguments)).value
            return result if result >= 0 else -ctypes.get_errno()

        @prototype
        def call(*arguments):
            result = replacement(real, *arguments)
            ctypes.set_errno(max(-result, 0))
            return max(result, -1)

        _callbacks.append(call)
        file_table.put(word, ctypes.cast(call, ctypes.c_void_p).value)

    def fail(self, name, code, path=None):
        """Every such call, or those on one file."""

        def failing(real, descriptor, *rest):
            hit = path is None or os.path.samestat(os.fstat(descriptor), path.stat())
            return -code if hit else real(descriptor, *rest)

        self.replace(name, failing)

    def restore(self, *names):
        for name in names or _ALL_CALLS:
            file_table.put(_ALL_CALLS[name][0], _REAL[name])

    def forbid_mappings(self):
        self._monkeypatch.setattr(file_table, "map_file", lambda *arguments: 0)


class Disk:
    """One folder of a disk that has only what was synced: of a file, and of the list of names."""

    def __init__(self, system, monkeypatch, folder):
        self.folder = folder
        self._synced, self._names = {}, {}
        self.history = []  # before each sync: what each name had synced, and what it held
        self._lock = threading.Lock()
        self._crashes = itertools.count()
        system.replace("fdatasync", self.fdatasync)
        monkeypatch.setattr(os, "fsync", self._fsync)

    def settle(self):
        """As after a long wait."""
        self._fsync(None)
        self._synced = {each.stat().st_ino: each.read_bytes() for each in self.folder.iterdir()}

    def fdatasync(self, real, descriptor):
        status = os.fstat(descriptor)
        with self._lock:
            self.history.append((self.contents(), self._held()))
            self._synced[status.st_ino] = os.pread(descriptor, status.st_size, 0)
        return 0

    def contents(self):
        return {name: self._synced.get(inode, b"") for name, inode in self._names.items()}

    def crash(self, contents=None):
        """A new folder, as this one would be after a power cut."""
        after = self.folder.with_name(f"{self.folder.name}-crash{next(self._crashes)}")
        after.mkdir()
        for name, data in (self.contents() if contents is None else contents).items():
            (after / name).write_bytes(data)
        return after

    def _held(self):
        return {each.name: each.read_bytes() for each in self.folder.iterdir()}

    def _fsync(self, descriptor):
        if descriptor is None or os.path.samestat(os.fstat(descriptor), self.folder.stat()):
            self._names = {each.name: each.stat().st_ino for each in self.folder.iterdir()}


class Trap:
    """Springs on the call with one number."""

    def __init__(self):
        self.arm(None)

    def arm(self, number):
        self._number, self._calls, self.sprung = number, itertools.count(), False

    def springs(self):
        hit = next(self._calls) == self._number
        self.sprung |= hit
        return hit

    def set_in(self, call, system, disk, monkeypatch):
        def native(real, *arguments):
            if self.springs():
                return -errno.EIO
            return disk.fdatasync(real, *arguments) if call == "fdatasync" else real(*arguments)

        def python(*arguments, **options):
            ours = sys._getframe(1).f_globals["__name__"].startswith(_OUR_MODULES)
            if ours and self.springs():
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*arguments, **options)

        if call in _ALL_CALLS:
            system.replace(call, native)
        else:
            real = getattr(*PYTHON_CALLS[call])
            monkeypatch.setattr(*PYTHON_CALLS[call], python)


def holdings():
    """What a call that fails must give back. It may shrink, as other tests' garbage goes."""
    volumes = file_table.words(file_table.VOLUMES, 8 * file_table.MAX_VOLUMES).nonzero()[0].size
    held = Counter(files=len(datafile._by_number), volumes=volumes)
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            link = str(entry.readlink())
            # A GPU's driver opens devices, pipes and sockets when it likes.
            if link.startswith(("/memfd:warpstore-doorbell", "/memfd:warpstore-check-")):
                continue  # a process's first launch and first check open these for good
            if "io_uring" in link or (link.startswith("/") and "/dev/nvidia" not in link):
                held[link] += 1
    return held


def members(folder, layout, count=2):
    """What create() and open() take: one path, or a set's."""
    return [folder / f"{n}.npy" for n in range(count)] if layout else folder / "0.npy"


def has_direct(path):
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        return False
    return True


def need_io_uring():
    try:
        uring.Ring(1).close()
    except OSError:
        pytest.skip("io_uring is forbidden here")
