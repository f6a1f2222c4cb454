"""The journal: an in-memory file shared by a process with open checks and its descendants.

Its first line lists the open checks, and only the owner writes it. Each later line is an event that
a descendant has appended. Every access holds `flock`, which is released if its holder is killed.
The file is the owner's memfd, so a written event survives its writer, and no reader has to be
running.

A datagram socket of the same name lets a descendant find the owner without searching every
ancestor's files, and report that it cannot use the journal. Any local user can send to the socket,
which at most adds a gap. Only the owner's user and root can open the journal.
"""

import contextlib
import fcntl
import json
import os
import select
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from warpstore.checker.processes import procfs
from warpstore.io import memfd

_CHUNK_BYTES = 1 << 13
_MAX_FAILURES = 1024  # per poll, so that a sender cannot keep the owner busy for ever


class Address(NamedTuple):
    """Identifies an owner, even if its pid is reused. Addresses sort oldest process first."""

    start_ticks: int
    pid: int

    def __str__(self) -> str:
        return f"warpstore-check-{self.start_ticks}-{self.pid}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        return cls(*map(int, text.split("-")[-2:]))

    def send(self, datagram: bytes = b"") -> bool:
        """Send a datagram, unless it is empty, and return whether the owner's socket exists."""
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
                link.connect(f"\0{self}")
                if datagram:
                    link.send(datagram, socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True


class Journal:
    """The owner's end. It is not thread-safe."""

    def __init__(self) -> None:
        own = procfs.status(os.getpid())
        self.address = Address(own.start_ticks if own else 0, os.getpid())
        self._descriptor = memfd.create(str(self.address))
        self._first_bytes = 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self.address}")
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def exchange(self, checks: list[str]) -> list[Any]:
        """Publish the open checks, each as JSON, and remove and return the events, atomically."""
        first = f"[{','.join(checks)}]\n".encode()
        with _Locked(self._descriptor):
            size, start = os.lseek(self._descriptor, 0, os.SEEK_END), self._first_bytes
            lines = _read(self._descriptor, start, size).split(b"\n") if size > start else []
            os.pwrite(self._descriptor, first, 0)
            if size > len(first):
                os.ftruncate(self._descriptor, len(first))
            self._first_bytes = len(first)
        events = []
        for line in filter(None, lines):
            # A killed writer leaves a partial line. Its launch then shows as one that never ended.
            with contextlib.suppress(ValueError):
                events.append(json.loads(line))
        return events

    def take_failures(self) -> Iterator[int]:
        """Yield the processes that could not use the journal."""
        for _ in range(_MAX_FAILURES):
            if not self._poller.poll(0):
                return
            if (pid := self._socket.recv(16, socket.MSG_DONTWAIT)).isdigit():
                yield int(pid)

    def close(self) -> None:
        os.close(self._descriptor)
        self._socket.close()


class Link:
    """A descendant's end. It keeps no descriptor, which the program could close and reuse."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._path: str | None = None
        with self._reporting_failure():
            self._path = memfd.find(address.pid, str(address))
            if self._path is None:
                raise FileNotFoundError

    def read_checks(self) -> bytes:
        """Return the list of open checks as JSON. It is empty if the owner has gone."""
        with self._reporting_failure(), self._opened() as descriptor:
            data = b""
            while descriptor is not None and b"\n" not in data:
                if not (more := os.pread(descriptor, _CHUNK_BYTES, len(data))):
                    break
                data += more
            return data.partition(b"\n")[0] or b"[]"
        return b"[]"

    def append(self, event: object) -> None:
        with self._reporting_failure(), self._opened() as descriptor:
            if descriptor is not None:
                with open(descriptor, "ab", closefd=False) as file:
                    file.write(f"\n{json.dumps(event)}".encode())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int | None]:
        descriptor = memfd.reopen(self._path, str(self.address)) if self._path else None
        if descriptor is None:
            self._path = None
            yield None
            return
        try:
            with _Locked(descriptor):
                yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Report an OSError by datagram, as when running as another user or out of descriptors."""
        try:
            yield
        except OSError:
            self.address.send(b"%d" % os.getpid())


class _Locked:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        # after only a close, a forked child would keep it
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def _read(descriptor: int, start: int, end: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(start)
        return file.read(end - start)
