"""Python's writes to a log's file, while the ring buffer's consumer is idle. It needs no device."""

import collections
import errno
import functools
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import KernelError, LostWritesError
from warpstore.io import datafile, deletion, file_table, read_mode
from warpstore.io.buffers import contiguous
from warpstore.io.parallel import overlapped
from warpstore.log import compaction, frames, journal, marks
from warpstore.log.format import BLOCK, FRAMES_START, SUPERBLOCKS, damage
from warpstore.log.replay import Mover, Replay

SLACK = 4 << 20

_MOST_WRITERS = 6


def new_epoch() -> int:
    """Return a random epoch, so that no stale frame or user's record passes for one of its own."""
    return secrets.randbits(62)


class Writer:
    """Commits, clears and closes. An existing file is unchanged until there is a write."""

    def __init__(self, replay: Replay, *, is_new: bool = False) -> None:
        self._replay, self._file = replay, replay.file
        self.address, self._journal = replay.address, replay.journal
        # Each commit reads these, and a record's attributes take microseconds.
        self._end, self._failure = replay.field("end"), replay.field("failure")
        self._poisoned = replay.field("poisoned")
        self._batch = np.zeros(1, frames.BATCH)
        self._buffer, self._zeros = contiguous(frames.BUFFER_BYTES), contiguous(journal.MOST_ZEROS)
        self._journal.batch, self._journal.zeros = self._batch.ctypes.data, self._zeros.ctypes.data
        self._journal.buffer = self._batch["buffer"] = self._buffer.ctypes.data
        self._journal.next_epoch, self._journal.slack = new_epoch(), SLACK
        self._probe = deletion.new_probe(self._file.descriptor)
        self._journal.probe, self._journal.written = self._probe.ctypes.data, self._file.size
        self._journal.resume_at = 0 if is_new else replay.spare_superblock
        read_mode.open_direct(self._file)

    @property
    def has_begun(self) -> bool:
        """Whether the file is new, or has been written."""
        return not self._journal.resume_at

    @property
    def is_empty(self) -> bool:
        return bool(self._journal.end == self._journal.start)

    @property
    def end(self) -> int:
        return self._end[0]

    def explain(self, status: int) -> Exception:
        if status == journal.DAMAGED:
            position = self._file.get(file_table.FAILED_AT)
            return damage(self._file.path, position, "a frame changed while the log was open")
        if status == journal.DELETED:
            return deletion.deleted_error(self._file.path)
        if status == journal.POISONED:
            reason = (
                "writes were lost: a file was cut short under kernels that read it, so the log's "
                "uncommitted changes may hold its zeros. Open it again, for all that was "
                "acknowledged"
            )
            return LostWritesError(errno.EIO, reason, self._file.path)
        if status == journal.MALFORMED:
            return KernelError(
                f"the log {self._file.path!r} was given changes that make no sense, and has kept "
                "none of them; threads may have raced on a partition, which ws.check would show"
            )
        return datafile.failure(status)

    def failure(self) -> Exception | None:
        """Return the error that has stopped all writes, if any."""
        status = self._failure[0] or self._poisoned[0]
        return self.explain(status) if status else None

    def raise_failure(self) -> None:
        if status := self._failure[0] or self._poisoned[0]:
            raise self.explain(status)

    def poison(self) -> None:
        """Refuse every later commit. Any thread may call it, while the consumer is at work too."""
        self._poisoned[0] = journal.POISONED

    def allow_deferred_marks(self) -> None:
        """Let kernels' commits defer their marks, for a thread to write when they pause."""
        self._journal.may_defer_marks = True

    def require_name(self) -> None:
        """Fail the log and raise if its file was deleted."""
        marks.write_deferred(self.address)
        journal.require_name(self.address)
        self.raise_failure()

    def begin(self) -> None:
        """Get ready to write. The first time, this truncates any torn tail."""
        marks.write_deferred(self.address)
        journal.resume(self.address)
        self.raise_failure()

    def roll_back(self) -> None:
        """Discard an unfinished commit, as reopening would."""
        self._batch[["closed_bytes", "data_bytes", "entries"]] = self._journal.remaining = 0
        self._replay.run_again()
        self._journal.resume_at = self._replay.spare_superblock
        self.begin()

    def close(self) -> None:
        if self.has_begun:
            self.begin()
            journal.set_superblocks_and_cut(self.address, SUPERBLOCKS[0], True)
            self.raise_failure()

    def clear(self) -> None:
        if not self.is_empty:
            self.begin()
            compaction.clear(self.address)
        self.require_name()

    def prepare(self, nbytes: int) -> int:
        """Prepare for a commit of at least `nbytes`, and return how many buffers it can use."""
        self.begin()
        count, end = -(-nbytes // frames.BUFFER_BYTES), (self._journal.end + nbytes) & -BLOCK
        # The OS serialises writes that lengthen a file.
        if count > 1 and end > self._file.get(file_table.SIZE):
            journal.resize(self.address, end)
        return min(count, _MOST_WRITERS)

    def commit(
        self,
        sizes: NDArray[np.int64],
        kept: NDArray[np.int64],
        buffers: Sequence[int],
        fetch: Mover,
    ) -> None:
        """Write and sync all that differs as one commit. `fetch` copies pieces into a buffer."""
        writes = self._writes(sizes, kept, buffers, fetch)
        collections.deque(overlapped(writes, len(buffers)), maxlen=0)
        journal.finish(self.address, True)
        self.raise_failure()

    def after_commit(self) -> None:
        """Mark the commit, which can then no longer be undone, and compact if that is due."""
        marks.mark(self.address)
        compaction.compact_if_due(self.address)
        self.raise_failure()

    def shrink(self) -> None:
        """Remove all dead bytes. Reaching the front of the file may take two compactions."""
        for _ in range(2):
            compaction.compact(self.address)
            self.raise_failure()
            if self._journal.start == FRAMES_START:
                break
        journal.resize(self.address, self.end)
        self.raise_failure()

    def _writes(
        self,
        sizes: NDArray[np.int64],
        kept: NDArray[np.int64],
        buffers: Sequence[int],
        fetch: Mover,
    ) -> Iterator[Callable[[], None]]:
        pieces, partition = np.empty(frames.MOST_PIECES, frames.PIECE), 0
        batch = np.zeros(1, frames.BATCH)
        arguments = self.address, batch.ctypes.data, sizes.ctypes.data, kept.ctypes.data
        for index, buffer in itertools.cycle(enumerate(buffers)):
            batch["buffer"] = buffer
            count, partition = journal.plan(*arguments, partition, pieces.ctypes.data)
            self.raise_failure()
            position, nbytes = int(self._journal.end), frames.close_batch(batch.ctypes.data)
            self._journal.end += nbytes
            fetch(pieces[:count], index)()
            last = partition == len(sizes)
            yield functools.partial(
                journal.write_frames, self.address, position, nbytes, buffer, last
            )
            if last:
                return
