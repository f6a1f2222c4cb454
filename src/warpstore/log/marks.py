"""High-water marks, by which a reader tells a lost commit from one that never happened.

After a commit's sync, the first anchor is written again with the new end. It takes no sync of its
own: it survives a kill, and the next commit's sync takes it to the disk. If a power cut tears it,
the second anchor still names the same journal.

Kernels that commit in a tight loop would be slowed by that write. So their mark also gives a size
for the file, which shows any cut of the commits that lie within it. Those are marked when the
kernels pause.
"""

from warpstore.io import file_table, mutex, syscalls
from warpstore.log.format import ANCHORS
from warpstore.log.journal import JOURNAL, journal_at, write_anchor
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load64

MOST_LAG = 4 << 20  # bytes of frames

_FIRST_ANCHOR = ANCHORS[0]
_SIZE = file_table.SIZE
_LOCK = JOURNAL.fields["mark_lock"][1]  # type: ignore[index]
_LOCK_NAP_MICROSECONDS = 20


@jit
def mark(address: int) -> None:
    """Record the commit that has just been synced."""
    write_anchor(address, _FIRST_ANCHOR, False, 0)


@jit
def mark_or_defer(address: int) -> None:
    """Record a kernel's commit, or leave it to `catch_up` if the last mark's size covers it."""
    journal = journal_at(address)
    if not journal.may_lag:
        mark(address)
    elif journal.committed <= journal.promised:
        journal.is_lagging = True
    else:
        size, most = load64(journal.file + _SIZE), journal.committed + MOST_LAG
        write_anchor(address, _FIRST_ANCHOR, False, min(size, most))
        if size == journal.committed and not journal.failure:
            # Large commits lay no zeros ahead. If this fails, each of them is marked.
            syscalls.resize(journal.file, most)


@jit
def catch_up(address: int) -> None:
    """Write a deferred mark. Python calls it before it writes, so that the thread then has none."""
    mutex.acquire(address + _LOCK, _LOCK_NAP_MICROSECONDS)
    journal = journal_at(address)
    if journal.is_lagging:
        write_anchor(address, _FIRST_ANCHOR, False, journal.promised)
    mutex.release(address + _LOCK)
