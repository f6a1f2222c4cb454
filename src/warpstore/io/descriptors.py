"""Opening regular files, with errors that include the path."""

import contextlib
import errno
import os
import resource
import stat
from collections.abc import Iterator

from warpstore.errors import StorageError, UnsupportedError

_SPARE_DESCRIPTORS = 256  # for the rest of the program


def open_regular(path: str | os.PathLike[str], flags: int) -> int:
    """Open a regular file, and return its descriptor. Raise the open-file limit if needed."""
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        if _raise_limit():
            return open_regular(path, flags)
        reason = "too many open files; raise the hard limit that `ulimit -Hn` shows"
        raise StorageError(errno.EMFILE, reason, os.fsdecode(path)) from None
    try:
        if descriptor + _SPARE_DESCRIPTORS >= resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            _raise_limit()
        mode, name = os.fstat(descriptor).st_mode, os.fsdecode(path)
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(mode):
            raise UnsupportedError(f"{name!r} is a pipe or a device, not a regular file")
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Re-raise an OSError with `path` as its file name. A plain OSError becomes a StorageError."""
    try:
        yield
    except OSError as error:
        kind = StorageError if type(error) is OSError else type(error)
        raise kind(error.errno, error.strerror, path) from None


def _raise_limit() -> bool:
    """Double the soft limit on open files, up to the hard limit, and return whether it rose.

    A data set may have more shards than the usual limit of 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (OSError, ValueError):
        return False
    return wanted > soft
