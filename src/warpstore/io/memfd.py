"""Anonymous in-memory files (memfd). Other processes open them through /proc."""

import contextlib
import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Create an empty file, and return its descriptor."""
    # os.memfd_create is missing from a Python that was built against an old C library.
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def find(pid: int, name: str) -> str | None:
    """Return a /proc path to the memfd called `name` in process `pid`, or None if it has none."""
    with os.scandir(f"/proc/{pid}/fd") as entries:
        return next((each.path for each in entries if _has_name(each.path, name)), None)


def reopen(path: str, name: str) -> int | None:
    """Open a path from `find`. Return None if its process has since closed the file or exited."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if _has_name(path, name):
            descriptor = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            if _has_name(f"/proc/self/fd/{descriptor}", name):
                return descriptor
            os.close(descriptor)
    return None


def _has_name(path: str, name: str) -> bool:
    try:
        target = os.readlink(path)  # noqa: PTH115  (pathlib is slow to import)
    except (FileNotFoundError, ProcessLookupError):
        return False
    return target.removesuffix(" (deleted)") == f"/memfd:{name}"
