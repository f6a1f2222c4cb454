"""Updating a set's labels when a writer opens it, at each flush, and when it closes."""

import contextlib
import ctypes
import errno
import itertools
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from warpstore.arrays import multifile, replicas
from warpstore.arrays.multifile import Member
from warpstore.errors import FormatError, StorageError
from warpstore.io import datafile, file_table, mutex, stamps
from warpstore.io.datafile import DataFile

_LOCK_SLEEP_MICROSECONDS = 50


class SetWriter:
    """The writer of a set whose members have one stamp, and are synced and marked unfinished."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.files = [each.file for each in members]
        self._is_replicated = not members[0].label.stripe_bytes
        self._errors = [_count(file, file_table.ERRORS) for file in self.files]
        headers = [file.read(0, layout.offset) for file, _, layout in members]
        self._members = np.array(
            [
                (file.record, zlib.crc32(header), multifile.pack(label, header), b"")
                for (file, label, _), header in zip(members, headers, strict=True)
            ],
            stamps.MEMBER,
        )
        self._state = np.zeros(1, stamps.STATE)
        self._state["members"], self._state["count"] = self._members.ctypes.data, len(members)
        self._state["stamp"] = np.uint64(members[0].label.stamp).view(np.int64)
        self._state["writes"] = sum(_count(file, file_table.WRITES) for file in self.files)
        self.step()  # none is due. These compile now what a flush at exit would need
        with self._without_steps():
            pass
        self.files[0].put(file_table.STAMPS, self._state.ctypes.data)

    @classmethod
    def begin(cls, members: Sequence[Member]) -> "SetWriter":
        """Repair replicas that a crash left unequal, and mark the set as being written."""
        files = [each.file for each in members]
        datafile.sync(files)  # a writer that was killed may have left a step unsynced
        if not members[0].label.stripe_bytes:
            replicas.prepare_for_writing(members)
        _restamp(members, secrets.randbits(64), unfinished=True)
        return cls(multifile.assemble(files))

    def step(self) -> int:
        """Sync the last step if need be, take the next if one is due, and return a status."""
        return stamps.flush(self._state.ctypes.data, 1)

    def prefer_healthy_replicas(self) -> None:
        """Mark as finished those that have not failed since the last call, if others have."""
        before, self._errors = (
            self._errors,
            [_count(file, file_table.ERRORS) for file in self.files],
        )
        failed = {
            file
            for file, old, new in zip(self.files, before, self._errors, strict=True)
            if new > old or file.get(file_table.SYNC_ERROR)
        }
        if failed and self._is_replicated:
            # Unmarked, any replica still has all that a flush has promised.
            with self._without_steps(), contextlib.suppress(StorageError, FormatError):
                members = multifile.assemble(self.files)
                if all(each.label.unfinished for each in members if each.file in failed):
                    _relabel(
                        (each for each in members if each.file not in failed), unfinished=False
                    )

    def finish(self) -> None:
        """Mark the set as closed. Every write has been synced."""
        members = multifile.assemble(self.files)
        if self._is_replicated:
            with replicas.sealing(self.files) as stamp:
                _restamp(members, stamp, unfinished=False)
        else:
            _restamp(members, secrets.randbits(64), unfinished=False)

    def detach(self) -> None:
        """Unregister the state from native code."""
        self.files[0].put(file_table.STAMPS, 0)

    def leak(self) -> None:
        """Never free the state, since a call that is stuck in the system may still use it."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextlib.contextmanager
    def _without_steps(self) -> Iterator[None]:
        """Hold back kernels' flushes, so that a label is not written back with an old stamp."""
        lock = self._state["lock"].ctypes.data
        try:
            mutex.acquire(lock, _LOCK_SLEEP_MICROSECONDS)
            yield
        finally:
            mutex.release(lock)


def sync(files: Sequence[DataFile], writers: Sequence[SetWriter]) -> None:
    """Sync the files, and record that in the labels of these sets among them."""
    try:
        status = 0
        for _ in range(stamps.ALL_STEPS):
            status = max([status, *(each.step() for each in writers)])
            datafile.sync(files)
        if status:
            error = datafile.failure(status)
            if error.errno == errno.ESTALE:
                error.add_note("Another program has replaced this member of the set.")
            raise error
    finally:
        for each in writers:
            each.prefer_healthy_replicas()


def _count(file: DataFile, word: int) -> int:
    return int(file.io_counters()[word // 8])


def _restamp(members: Sequence[Member], last: int, *, unfinished: bool) -> None:
    """Take two steps, so that an old copy cannot pass for a member that a crash left behind."""
    newest = multifile.newest(members).label
    chain = [newest.stamp, secrets.randbits(64), last]
    if any(each.label.stamp != newest.stamp for each in members):
        chain.insert(0, newest.previous_stamp)  # those behind catch up first
    for previous, stamp in itertools.pairwise(chain):
        _relabel(members, stamp=stamp, previous_stamp=previous, unfinished=unfinished)


def _relabel(members: Iterable[Member], **changes: Any) -> None:
    files = []
    for file, label, layout in members:
        packed = multifile.pack(label._replace(**changes), file.read(0, layout.offset))
        file.write(file.size - len(packed), packed)
        files.append(file)
    datafile.sync(files)
