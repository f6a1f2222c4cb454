"""A flat range of bytes over parts of files, which native code knows by a number."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warpstore.io import extents, file_table
from warpstore.io.datafile import DataFile

_numbers = file_table.Numbers(file_table.MOST_VOLUMES, "arrays")


class Segment(NamedTuple):
    """`nbytes` of a volume, kept from `start` on in each of `files`."""

    files: tuple[DataFile, ...]
    start: int
    nbytes: int
    stripe_bytes: int = 0  # zero if each file has all the bytes


class Volume:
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
        self.number = _numbers.take()
        file_table.put(file_table.VOLUMES + 8 * self.number, self._map.ctypes.data)

    def allow_writes(self, allowed: bool) -> None:
        self._map[extents.WRITABLE // 8] = allowed

    def leak(self) -> None:
        """In place of closing, if a native call may never end."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def close(self) -> None:
        """No native call may be under way. The files stay open."""
        file_table.put(file_table.VOLUMES + 8 * self.number, 0)
        _numbers.give_back(self.number)
