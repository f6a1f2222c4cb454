"""A byte of shared memory by which a process learns that an ancestor has opened a race check.

A launch only reads the byte. The ancestor is looked for at a process's first launch, and again
after each ring. The bell exists before the search, and an ancestor can be found before it rings,
so one of the two always sees the other.
"""

import contextlib
import importlib
import mmap
import os
import threading

from warpstore.io import memfd

_NAME = "warpstore-doorbell"
# By name, as a plugin is, since the checker lies above this package.
_LISTENER = "warpstore.checker.processes.discovery"

_bell: mmap.mmap | bytearray = bytearray([1])
_answering = threading.Lock()


def answer() -> None:
    """Join the checks of this process's ancestors, if there may be new ones."""
    global _bell
    if _bell[0] or _answering.locked():
        with _answering:
            if _bell[0]:
                if isinstance(_bell, bytearray):
                    with contextlib.suppress(OSError):  # a launch must not fail for this
                        _bell = _shared_byte()
                _bell[0] = 0
                importlib.import_module(_LISTENER).join_ancestors()


def ring(pid: int) -> None:
    """Ring another process's bell. One that has launched nothing has none, and needs none."""
    with contextlib.suppress(OSError):
        path = memfd.find(pid, _NAME)
        if path and (descriptor := memfd.reopen(path, _NAME)) is not None:
            with os.fdopen(descriptor, "wb") as file:
                file.write(b"\1")


def _shared_byte() -> mmap.mmap:
    with os.fdopen(memfd.create(_NAME), "wb") as file:
        file.truncate(1)
        return mmap.mmap(file.fileno(), 1)


def _after_fork() -> None:
    global _bell, _answering
    _bell, _answering = bytearray([1]), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
