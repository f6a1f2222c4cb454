"""High-water marks, by which a reader tells a lost commit from one that never happened.

After a commit's sync, the first superblock is written again with the new end. That takes no sync of
its own: it survives a kill, and the next commit's sync makes it durable. If a power cut tears it,
the second superblock still names the same journal.

That write would slow kernels that commit in a tight loop. So their mark also gives a least size for
the file, which reveals any truncation of the commits within it. The marks of those commits are
deferred until the kernels pause.
"""

from warpstore.io import file_table, mutex, syscalls
from warpstore.log.format import SUPERBLOCKS
from warpstore.log.journal import JOURNAL, journal_at, write_superblock
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load64

MOST_UNMARKED_BYTES = 4 << 20  # bytes of frames

_FIRST_SUPERBLOCK = SUPERBLOCKS[0]
_SIZE = file_table.SIZE
_LOCK = JOURNAL.fields["mark_lock"][1]  # type: ignore[index]
_LOCK_SLEEP_MICROSECONDS = 20


@jit
def mark(address: int) -> None:
    """Record the commit that has just been synced."""
    write_superblock(address, _FIRST_SUPERBLOCK, False, 0)


@jit
def mark_or_defer(address: int) -> None:
    """Record a kernel's commit, or defer that if the last mark's size covers it."""
    journal = journal_at(address)
    if not journal.may_defer_marks:
        mark(address)
    elif journal.committed <= journal.marked_size:
        journal.has_deferred_mark = True
    else:
        size, most = load64(journal.file + _SIZE), journal.committed + MOST_UNMARKED_BYTES
        write_superblock(address, _FIRST_SUPERBLOCK, False, min(size, most))
        if size == journal.committed and not journal.failure:
            # Large commits preallocate no zeros. If this fails, each of them is marked.
            syscalls.resize(journal.file, most)


@jit
def write_deferred(address: int) -> None:
    """Write any deferred mark. Python calls it first, so the thread has none left to write."""
    mutex.acquire(address + _LOCK, _LOCK_SLEEP_MICROSECONDS)
    journal = journal_at(address)
    if journal.has_deferred_mark:
        write_superblock(address, _FIRST_SUPERBLOCK, False, journal.marked_size)
    mutex.release(address + _LOCK)
