"""The journal: a write-ahead log of frames, and the partition sizes that it adds up to.

It is native code, so that kernels can commit with no Python.

Invariants
- Nothing from `start` to `end` is written again while a superblock on the disk names their epoch.
- A sync separates a write to one superblock from a write to the other, so one is always whole.
- All that a superblock names was synced before it was written.
- The file is never cut below the size that a superblock on the disk gives.
- After the first failure, nothing more is written.
"""

import numpy as np

from warpstore.io import checksum, deletion, file_table, syscalls
from warpstore.io.statuses import WRITING, is_disk_full
from warpstore.log import frames
from warpstore.log.format import BLOCK, SUPERBLOCKS, Superblock
from warpstore.log.frames import ENTRY_BYTES, LONGEST_ENTRY, PIECE_BYTES
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import load64, store64

JOURNAL = np.dtype(
    [
        (name, "i8")
        for name in (
            "file",  # its record in the table of files
            "partitions",
            "capacity",
            "sizes",  # the address of the partitions' sizes, as of `end`
            "live",  # the bytes that entries for just those contents would take
            "epoch",
            "start",
            "end",
            "committed",  # the end of the last frame that ends a commit. It has been synced
            "failure",  # a status
            # For a writer:
            "next_epoch",
            "slack",  # the dead bytes that are not worth a compaction
            "batch",  # for kernels' commits and compaction
            "buffer",  # the batch's
            "zeros",
            "written",  # the end of the blocks that are not a hole
            "probe",  # for deletion.is_deleted
            "threads",  # ErrorRecord.threads
            "poisoned",  # POISONED or zero. Any thread may set it, unlike `failure`
            "resume_at",  # the superblock to write first when reopening, then zero
            # For marks.py:
            "marked_size",  # the size in the first superblock
            "may_defer_marks",
            "has_deferred_mark",
            "mark_lock",
            # The change that a kernel's message is in the middle of:
            "partition",
            "remaining",
        )
    ]
)
journal_at = intrinsics.record_at(JOURNAL)

# Statuses, beside those of io/statuses.py.
DAMAGED, MALFORMED, DELETED, POISONED = 1, 2, 3, 4
SHRUNK = -(1 << 63)  # ws::detail::kShrunk
MOST_ZEROS = 1 << 20

_superblock_at = intrinsics.record_at(np.dtype([(name, "<i8") for name in Superblock._fields]))
_SUPERBLOCK_SUM = sum(SUPERBLOCKS)
_SIZE = file_table.SIZE
_SMALL_WRITE = 64 << 10
_memset = intrinsics.libc("memset")


@inlined
def _cost(size: int) -> int:
    return frames.padded(size) + (size + LONGEST_ENTRY - 1) // LONGEST_ENTRY * ENTRY_BYTES


@inlined
def size_of(address: int, partition: int) -> int:
    """Return a partition's size, or -1 if there is no such partition."""
    journal = journal_at(address)
    return load64(journal.sizes + 8 * partition) if partition < journal.partitions else -1


@inlined
def apply(address: int, partition: int, kept: int, nbytes: int) -> bool:
    """Apply a change to the sizes. Return False if it cannot follow those before."""
    journal, size = journal_at(address), size_of(address, partition)
    if not (0 <= kept <= size and 0 <= nbytes <= min(LONGEST_ENTRY, journal.capacity - kept)):
        return False
    journal.live += _cost(kept + nbytes) - _cost(size)
    store64(journal.sizes + 8 * partition, kept + nbytes)
    return True


@inlined
def enter(address: int, batch: int, partition: int, kept: int, nbytes: int) -> int:
    """Add a change to the batch and return the place for its bytes, or fail the journal."""
    cut_to = kept if kept < size_of(address, partition) else -1
    if apply(address, partition, kept, nbytes):
        return frames.add(batch, journal_at(address).end, partition, cut_to, nbytes)
    journal_at(address).failure = MALFORMED
    return 0


@jit
def planned_bytes(sizes: int, kept: int, partitions: int) -> int:
    """Return the bytes of the entries that `plan` would make, or slightly fewer."""
    nbytes = 0
    for offset in range(0, 8 * partitions, 8):
        if load64(kept + offset) != load64(sizes + offset):
            nbytes += max(_cost(load64(sizes + offset) - (load64(kept + offset) & ~SHRUNK)), 1)
    return nbytes


@jit
def plan(
    address: int, batch: int, sizes: int, kept: int, first: int, pieces: int
) -> tuple[int, int]:
    """Fill a batch with entries that take partitions from `kept` to `sizes`, which are addresses.

    It advances `kept`. Return the number of pieces, and the partition to continue from.
    """
    journal, count = journal_at(address), 0
    for partition in range(first, journal.partitions):
        size = load64(sizes + 8 * partition)
        while load64(kept + 8 * partition) != size and not journal.failure:
            begin = load64(kept + 8 * partition) & ~SHRUNK
            nbytes = min(size - begin, LONGEST_ENTRY)
            if not frames.has_room(batch, journal.end, nbytes):
                return count, partition
            piece = frames.piece_at(pieces + count * PIECE_BYTES)
            piece.partition, piece.kept, piece.nbytes = partition, begin, nbytes
            piece.place = enter(address, batch, partition, begin, nbytes)
            store64(kept + 8 * partition, begin + nbytes)
            count += nbytes > 0 and not journal.failure
    return count, journal.partitions


@jit
def write(address: int, position: int, nbytes: int, memory: int) -> None:
    journal = journal_at(address)
    if not journal.failure:
        # Several threads may be here, so none that succeeds stores its status.
        status = syscalls.transfer_blocks(journal.file, WRITING, position, nbytes, memory)
        if status:
            journal.failure = status


@jit
def write_frames(address: int, position: int, nbytes: int, buffer: int, commits: bool) -> None:
    """Write a closed batch. Several threads may each write one, to its own place before `end`."""
    journal = journal_at(address)
    frames.seal(buffer, nbytes, journal.epoch, position, journal.committed, commits)
    write(address, position, nbytes, buffer)


@jit
def finish(address: int, commits: bool) -> None:
    """Follow the writes up to `end` with a sync, if they end a commit.

    A sync that lengthens the file takes nearly twice as long, so a small write that does so also
    preallocates zeros for later commits.
    """
    journal = journal_at(address)
    if journal.end > journal.written and not journal.failure:
        ahead = (
            min(journal.end, MOST_ZEROS) if journal.end - journal.committed < _SMALL_WRITE else 0
        )
        write(address, journal.end, ahead, journal.zeros)
        if is_disk_full(journal.failure):  # the commit itself has fitted
            journal.failure = ahead = 0
        journal.written = journal.end + ahead
        store64(journal.file + _SIZE, max(load64(journal.file + _SIZE), journal.written))
    if commits:
        sync(address)
        require_name(address)
        journal.committed = journal.end


@jit
def require_name(address: int) -> None:
    """Fail the log if its file was deleted. Call it before acknowledging anything."""
    journal = journal_at(address)
    if not journal.failure and deletion.is_deleted(journal.probe):
        journal.failure = DELETED


@jit
def append_batch(address: int, commits: bool) -> None:
    journal = journal_at(address)
    position, nbytes = journal.end, frames.close_batch(journal.batch)
    journal.end += nbytes
    write_frames(address, position, nbytes, journal.buffer, commits)
    finish(address, commits)


@jit
def sync(address: int) -> None:
    journal = journal_at(address)
    journal.failure = journal.failure or syscalls.sync(journal.file)


@jit
def resize(address: int, size: int) -> None:
    journal = journal_at(address)
    journal.failure = journal.failure or syscalls.resize(journal.file, size)
    journal.written = min(journal.written, size)


@jit
def write_superblock(address: int, position: int, closed: bool, size: int) -> None:
    """Write one superblock, with no sync. The batch must be empty, since this uses its buffer."""
    journal = journal_at(address)
    block = journal.buffer
    _memset(block, 0, BLOCK)
    superblock = _superblock_at(block)
    superblock.epoch, superblock.start, superblock.end = (
        journal.epoch,
        journal.start,
        journal.committed,
    )
    superblock.closed, superblock.size = closed, size
    checksum.seal(block, BLOCK)
    write(address, position, BLOCK, block)
    journal.marked_size, journal.has_deferred_mark = size, False


@jit
def set_superblocks(address: int, first: int, closed: bool) -> None:
    """Write and sync both copies, starting with the one at `first`. The other must be whole."""
    sync(address)
    for position in (first, _SUPERBLOCK_SUM - first):
        write_superblock(address, position, closed, 0)
        sync(address)


@jit
def set_superblocks_and_cut(address: int, first: int, closed: bool) -> None:
    """Write both superblocks, then cut the file at `end`.

    While one may be torn, the file is too long to pass for a log that was closed cleanly.
    """
    journal = journal_at(address)
    if load64(journal.file + _SIZE) == journal.end:
        resize(address, journal.end + BLOCK)
    set_superblocks(address, first, closed)
    resize(address, journal.end)


@jit
def resume(address: int) -> None:
    """Before the first write since a replay, mark the log as open and drop any torn tail."""
    journal = journal_at(address)
    if journal.resume_at:
        set_superblocks_and_cut(address, journal.resume_at, False)
        sync(address)
        journal.resume_at = 0
