"""Power cuts: a record of the calls that change a file, and what a disk may hold at each."""

import ctypes
import threading
from typing import NamedTuple

SECTOR = 512


class Event(NamedTuple):
    call: str  # pwrite, ftruncate or fdatasync
    position: int = 0
    data: bytes = b""
    note: object = None  # what had been promised when it began


class Recorder:
    """Syncs are only recorded. `take_note()` is called before each call."""

    def __init__(self, system, take_note=lambda: None):
        self.events, self.take_note = [], take_note
        self._lock = threading.Lock()
        system.replace("pwrite", self._pwrite)
        system.replace("ftruncate", self._ftruncate)
        system.replace("fdatasync", lambda real, descriptor: self.add("fdatasync"))

    def add(self, *fields):
        with self._lock:
            self.events.append(Event(*fields)._replace(note=self.take_note()))
        return 0

    def _pwrite(self, real, descriptor, memory, nbytes, position):
        self.add("pwrite", position, ctypes.string_at(memory, nbytes))
        return real(descriptor, memory, nbytes, position)

    def _ftruncate(self, real, descriptor, size):
        self.add("ftruncate", size)
        return real(descriptor, size)


class Medium(NamedTuple):
    """A file: its bytes at the last sync, and the changes since."""

    synced: bytes
    pending: tuple = ()

    def after(self, event):
        if event.call == "fdatasync":
            return Medium(self.cached())
        return Medium(self.synced, (*self.pending, event))

    def cached(self):
        """What a process finds if the last one was killed."""
        return self._with(self.pending)

    def outcomes(self, rng):
        """After a power cut: changes are dropped, reordered or torn."""
        pending = self.pending
        yield self.synced
        if pending:
            yield self.cached()
            yield self._with(pending[::-1])
            yield self._with([_spoilt(each, rng) for each in pending])
            sectors = [sector for each in pending for sector in _sectors(each)]
            yield self._with([each for each in sectors if rng.random() < 0.7])
        for index, event in enumerate(pending):
            others = pending[:index] + pending[index + 1 :]
            yield self._with([*others, _spoilt(event, rng)])
            if others:
                yield self._with(others)
                yield self._with([event])
                yield self._with([*others[:-1], _spoilt(others[-1], rng)])

    def _with(self, events):
        image = bytearray(self.synced)
        for call, position, data, _ in events:
            image.extend(bytes(max(position + len(data) - len(image), 0)))
            image[position : None if call == "ftruncate" else position + len(data)] = data
        return bytes(image)


def _sectors(event):
    starts = range(0, max(len(event.data), 1), SECTOR)
    return [
        event._replace(position=event.position + at, data=event.data[at:][:SECTOR]) for at in starts
    ]


def _spoilt(event, rng):
    """Worse than a disk should be: from any byte on, a write leaves noise."""
    good = int(rng.integers(len(event.data) + 1))
    return event._replace(data=event.data[:good] + rng.bytes(len(event.data) - good))
