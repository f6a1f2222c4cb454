"""Advisory file locks that stay with the process that took them.

An flock belongs to an open file description, which a forked child shares through its descriptors
and its mappings. So a child swaps each locked descriptor for an unlocked one, and a locked
descriptor must never be mapped.
"""

import contextlib
import errno
import fcntl
import os
import re
from pathlib import Path

from warpstore.errors import StorageError

_ENOTSUPP = 524  # the kernel's own code, which some cluster file systems let out
_NO_LOCKS = errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, _ENOTSUPP
_LISTED = re.compile(r"(?m)^\d+: FLOCK +\w+ +\w+ +([1-9]\d*) +(\w+):(\w+):(\d+) ")

_held: set["FileLock"] = set()


class FileLock:
    """Lock a descriptor's file, or raise a StorageError that names the holder.

    Release it before closing the descriptor. Where the file system has no locks, as on many
    clusters, `is_enforced` is false and only this process's own holders are kept out.
    """

    def __init__(self, descriptor: int, path: str, *, shared: bool = False) -> None:
        self._descriptor, self._shared = descriptor, shared
        self._status = os.fstat(descriptor)
        _held.add(self)  # first, in case another thread forks
        try:
            self.is_enforced = self._acquire(path)
        except BaseException:
            self.release()
            raise

    @property
    def is_held(self) -> bool:
        """False once it is released, and in a forked child."""
        return self in _held

    def release(self) -> None:
        """Unlock the file, even if a child that Python did not fork still has the descriptor."""
        if self.is_held:
            _held.discard(self)
            with contextlib.suppress(OSError):  # then closing unlocks it
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _acquire(self, path: str) -> bool:
        try:
            fcntl.flock(
                self._descriptor, (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise self._busy(path) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise StorageError(error.errno, f"locking it: {error.strerror}", path) from None
            if self._rivals():
                raise self._busy(path) from None
            return False
        return True

    def _rivals(self) -> list["FileLock"]:
        """List this process's other locks that exclude this one."""
        others = [each for each in _held - {self} if os.path.samestat(each._status, self._status)]
        return [each for each in others if not (each._shared and self._shared)]

    def _busy(self, path: str) -> StorageError:
        holders = _listed_holders(self._status) | {os.getpid() for _ in self._rivals()}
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
        if self._shared:
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in _NO_LOCKS and all(each._shared for each in self._rivals())
        return True


def _listed_holders(status: os.stat_result) -> set[int]:
    """Find the processes that Linux lists as holding a lock on this file."""
    try:
        listed = _LISTED.findall(Path("/proc/locks").read_text())
    except OSError:
        return set()
    return {
        int(pid)
        for pid, major, minor, inode in listed
        if int(inode) == status.st_ino
        # btrfs and overlayfs give stat another device than they give this list.
        and (os.makedev(int(major, 16), int(minor, 16)) == status.st_dev or _has_open(pid, status))
    }


def _has_open(pid: str, status: os.stat_result) -> bool:
    for link in Path("/proc", pid).glob("fd/*"):
        with contextlib.suppress(OSError):
            if os.path.samestat(link.stat(), status):
                return True
    return False


def _disown_in_child() -> None:
    while _held:
        descriptor = _held.pop()._descriptor
        try:
            unlocked = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        except OSError:
            unlocked = os.open("/", os.O_PATH)  # which fails every read and write
        os.dup2(unlocked, descriptor, inheritable=False)
        os.close(unlocked)


os.register_at_fork(after_in_child=_disown_in_child)
