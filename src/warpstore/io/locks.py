"""Advisory file locks that a forked child does not inherit.

An flock belongs to an open file description, which a forked child shares through its descriptors
and its mappings. So a child replaces each locked descriptor with an unlocked one, and a locked
descriptor must never be mapped.
"""

import contextlib
import errno
import fcntl
import os
import re
from pathlib import Path

from warpstore.errors import StorageError

_ENOTSUPP = 524  # a kernel-internal errno, which some cluster file systems leak
_NO_LOCKS = errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, _ENOTSUPP
_LISTED = re.compile(r"(?m)^\d+: FLOCK +\w+ +\w+ +([1-9]\d*) +(\w+):(\w+):(\d+) ")

_held: set["FileLock"] = set()


class FileLock:
    """An flock on a descriptor's file. Creating it raises a StorageError that names any holder.

    Release it before closing the descriptor. If the file system has no locks, as on many clusters,
    `is_enforced` is false and the lock works only within this process.
    """

    def __init__(self, descriptor: int, path: str, *, shared: bool = False) -> None:
        self.descriptor, self.shared = descriptor, shared
        self.status = os.fstat(descriptor)
        _held.add(self)  # first, in case another thread forks
        try:
            self.is_enforced = self._acquire(path)
        except BaseException:
            self.release()
            raise

    @property
    def is_held(self) -> bool:
        """Whether this process holds the lock: false after release, and in a forked child."""
        return self in _held

    def release(self) -> None:
        """Unlock the file, even if a child that Python did not fork still has the descriptor."""
        if self.is_held:
            _held.discard(self)
            with contextlib.suppress(OSError):  # closing the descriptor will unlock it
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def _acquire(self, path: str) -> bool:
        try:
            fcntl.flock(
                self.descriptor, (fcntl.LOCK_SH if self.shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise self._busy(path) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise StorageError(error.errno, f"locking it: {error.strerror}", path) from None
            if self._conflicting():
                raise self._busy(path) from None
            return False
        return True

    def _conflicting(self) -> list["FileLock"]:
        """Return this process's other locks that conflict with this one."""
        others = [each for each in _held - {self} if os.path.samestat(each.status, self.status)]
        return [each for each in others if not (each.shared and self.shared)]

    def _busy(self, path: str) -> StorageError:
        holders = _listed_holders(self.status) | {os.getpid() for _ in self._conflicting()}
        names = [
            f"{'this process' if pid == os.getpid() else 'another process'} (pid {pid})"
            for pid in sorted(holders)
        ]
        use = "reading" if self._has_only_readers() else "writing"
        where = " and ".join(names) or "a process on another machine or in another container"
        return StorageError(
            errno.EBUSY, f"it is open for {use} in {where}; close it there first", path
        )

    def _has_only_readers(self) -> bool:
        if self.shared:
            return False
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in _NO_LOCKS and all(each.shared for each in self._conflicting())
        return True


def _listed_holders(status: os.stat_result) -> set[int]:
    """Return the pids that /proc/locks lists as holding a lock on this file."""
    try:
        listed = _LISTED.findall(Path("/proc/locks").read_text())
    except OSError:
        return set()
    return {
        int(pid)
        for pid, major, minor, inode in listed
        if int(inode) == status.st_ino
        # On btrfs and overlayfs, stat and /proc/locks report different devices.
        and (os.makedev(int(major, 16), int(minor, 16)) == status.st_dev or _has_open(pid, status))
    }


def _has_open(pid: str, status: os.stat_result) -> bool:
    for link in Path("/proc", pid).glob("fd/*"):
        with contextlib.suppress(OSError):
            if os.path.samestat(link.stat(), status):
                return True
    return False


def _drop_locks_in_child() -> None:
    while _held:
        descriptor = _held.pop().descriptor
        try:
            unlocked = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        except OSError:
            unlocked = os.open("/", os.O_PATH)  # every read and write of this fails
        os.dup2(unlocked, descriptor, inheritable=False)
        os.close(unlocked)


os.register_at_fork(after_in_child=_drop_locks_in_child)
