"""Queries of /proc. A process may exit at any moment, and that is never an error here."""

import contextlib
import functools
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Status(NamedTuple):
    state: str  # "R" running, "D" waiting for a disk, "S" asleep, "Z" ended
    parent: int
    cpu_ticks: int
    start_ticks: int
    # Bit N - 1 is for signal N.
    ignored_signals: int
    caught_signals: int


def status(pid: int, thread: int | None = None) -> Status | None:
    text = _read(f"{pid}/stat" if thread is None else f"{pid}/task/{thread}/stat")
    if not (fields := text.rpartition(")")[2].split()):
        return None
    ticks = int(fields[11]) + int(fields[12])
    return Status(fields[0], int(fields[1]), ticks, int(fields[19]), *map(int, fields[30:32]))


def is_alive(pid: int) -> bool:
    found = status(pid)
    return found is not None and found.state != "Z"


def processes() -> frozenset[int]:
    """Return all pids. Some may have exited, since the list is cached until the next fork."""
    latest = _read("loadavg").rpartition(" ")[2].strip()
    return _listing(latest) if latest.strip("0") else frozenset(_list_ids())  # gVisor gives 0


@functools.lru_cache(maxsize=1)
def _listing(latest_pid: str) -> frozenset[int]:
    return frozenset(_list_ids())


def ancestors() -> Iterator[tuple[int, Status]]:
    """Yield this process's parent, then that one's, and so on."""
    pid = os.getppid()
    while pid and (found := status(pid)):
        yield pid, found
        pid = found.parent


def own_children() -> set[int]:
    """Return this process's children, with one system call if there are none."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return _children(os.getpid())


def descendants() -> set[int]:
    return with_descendants(own_children())


def thread_children(pid: int, thread: int) -> set[int]:
    return set(map(int, _read(f"{pid}/task/{thread}/children").split()))


def with_descendants(roots: Iterable[int]) -> set[int]:
    """Return those of these processes and their descendants that have not ended."""
    found, worklist = set(), list(roots)
    while worklist:
        if (pid := worklist.pop()) not in found and is_alive(pid):
            found.add(pid)
            worklist += _children(pid)
    return found


def is_busy(pid: int) -> bool:
    return any((found := status(pid, each)) and found.state in "RD" for each in _list_ids(pid))


def is_sleeping(pid: int) -> bool:
    """Return whether the process is in `time.sleep` or `sleep`, and so will resume by itself."""
    return _program(pid).startswith(("python", "sleep")) and "nanosleep" in _read(f"{pid}/wchan")


def may_have_inherited(pid: int, entry: str) -> bool:
    """Return whether a variable in the process's initial environment lists `entry`.

    During an exec the environment is unreadable, and the result is true.
    """
    environment = _read(f"{pid}/environ")
    if not environment and _program(pid) and not _read(f"{pid}/cmdline"):
        return True
    return f"{entry}:" in (environment or _read(f"{pid}/environ")).replace("\0", ":")


def has_cuda_context(pid: int) -> bool:
    """Return whether the CUDA driver's event thread runs in the process.

    Open driver files would be no proof, since a forked child inherits those.
    """
    return any(_read(f"{pid}/task/{each}/comm") == "cuda-EvtHandlr\n" for each in _list_ids(pid))


def describe(pid: int) -> str:
    name = _read(f"{pid}/comm").strip()
    return f"process {pid} ({name})" if name else f"process {pid}"


def _program(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name
    return ""


def _children(pid: int) -> set[int]:
    if Path("/proc/thread-self/children").exists():  # Linux can be built without it
        return {child for each in _list_ids(pid) for child in thread_children(pid, each)}
    return {each for each in _list_ids() if (found := status(each)) and found.parent == pid}


def _list_ids(pid: int | None = None) -> list[int]:
    """Return the ids of a process's threads, or of all processes."""
    try:
        names = os.listdir("/proc" if pid is None else f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return []
    return [int(each) for each in names if each.isdigit()]


def _read(name: str) -> str:
    try:
        with io.FileIO(f"/proc/{name}") as file:  # pathlib would take a third of a short check
            return file.readall().decode(errors="replace")
    except OSError:
        return ""
