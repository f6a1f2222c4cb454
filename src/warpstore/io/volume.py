"""Volumes: flat byte ranges over parts of files, which native code identifies by number."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warpstore.io import extents, file_table
from warpstore.io.datafile import DataFile

_numbers = file_table.IndexAllocator(file_table.MAX_VOLUMES, "arrays")


class Segment(NamedTuple):
    """`nbytes` of a volume, stored from offset `start` in each of `files`."""

    files: tuple[DataFile, ...]
    start: int
    nbytes: int
    stripe_bytes: int = 0  # zero if the files are replicas


class Volume:
    """The owner of an extent map, and of its entry in the file table."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = tuple(segments)
        self.nbytes = sum(each.nbytes for each in segments)
        self.files = list(dict.fromkeys(file for each in segments for file in each.files))
        members = [(file.record, each.start) for each in segments for file in each.files]
        self._members = np.array(members, np.int64)
        words, begin, first = [self.nbytes, len(segments), 0], 0, self._members.ctypes.data
        for each in segments:
            words += begin, begin + each.nbytes, each.stripe_bytes, len(each.files), first
            begin, first = begin + each.nbytes, first + len(each.files) * extents.MEMBER_BYTES
        self._map = np.array(words, np.int64)
        self.number = _numbers.allocate()
        file_table.put(file_table.VOLUMES + 8 * self.number, self._map.ctypes.data)

    def allow_writes(self, allowed: bool) -> None:
        self._map[extents.WRITABLE // 8] = allowed

    def leak(self) -> None:
        """Keep the map alive forever. Use it instead of `close` if a native call may hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def close(self) -> None:
        """Unregister the volume. No native call may be in flight. The files stay open."""
        file_table.put(file_table.VOLUMES + 8 * self.number, 0)
        _numbers.release(self.number)
