"""The location of large temporary files. On many systems /tmp is in memory, and too small."""

import os
import re
import tempfile
from pathlib import Path

IN_MEMORY = frozenset({"tmpfs", "ramfs"})
_MOUNTS = Path("/proc/self/mounts")


def directory() -> Path:
    """Return TMPDIR if it is set, or else the first usual temporary directory that is on a disk."""
    if chosen := os.environ.get("TMPDIR"):
        return Path(chosen)
    default = Path(tempfile.gettempdir())
    for place in (default, Path("/var/tmp"), Path()):
        if os.access(place, os.W_OK | os.X_OK) and file_system(place) not in IN_MEMORY:
            return place
    return default


def folder() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory under `directory()`."""
    parent = directory()
    try:
        return tempfile.TemporaryDirectory(prefix="warpstore-", dir=parent)
    except OSError as error:
        problem = f"cannot keep temporary files here ({error.strerror}); set TMPDIR to a folder"
        raise OSError(error.errno, problem, str(parent)) from error


def file_system(path: Path) -> str:
    """Return the type of the file system that holds `path`, such as "ext4", or "unknown"."""
    try:
        table = _MOUNTS.read_bytes()
    except OSError:
        return "unknown"
    # A later mount hides an earlier one at the same place.
    kinds = {_unescape(line.split()[1]): line.split()[2].decode() for line in table.splitlines()}
    path = path.resolve()
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "unknown")


def _unescape(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field)))
