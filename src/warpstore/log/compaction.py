"""Compaction: rewriting the live contents as a new epoch, in native code that needs no Python.

The new frames go to the front of the file if they fit before the old ones, and else behind them.
The old epoch stays whole until both superblocks name the new one.
"""

from warpstore.io import file_table
from warpstore.log import frames, windows
from warpstore.log.format import BLOCK, FRAMES_START, SUPERBLOCKS
from warpstore.log.frames import MOST_PIECES, PIECE_BYTES
from warpstore.log.journal import DAMAGED, append_batch, journal_at, plan, resize, set_superblocks
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import copy, load64, store64, widen

_FIRST_SUPERBLOCK = SUPERBLOCKS[0]
_SIZE, _FAILED_AT = file_table.SIZE, file_table.FAILED_AT
_WINDOW_BYTES = windows.WINDOW.itemsize
_calloc, _free, _memset = map(intrinsics.libc, ("calloc", "free", "memset"))


@jit
def _begin_epoch(address: int, start: int) -> None:
    journal = journal_at(address)
    journal.epoch, journal.next_epoch = journal.next_epoch, journal.next_epoch + 1
    rewind(address, start)


@jit
def rewind(address: int, start: int) -> None:
    """Reset the in-memory state to that of an empty journal at `start`."""
    journal = journal_at(address)
    journal.start = journal.end = journal.committed = start
    _memset(journal.sizes, 0, 8 * journal.partitions)
    journal.live = 0


@jit
def _adopt_epoch(address: int) -> None:
    """Switch the superblocks to the new epoch. Keep some spare blocks, which sync faster."""
    journal = journal_at(address)
    set_superblocks(address, _FIRST_SUPERBLOCK, False)
    if load64(journal.file + _SIZE) > journal.end + 4 * journal.slack:
        resize(address, journal.end + journal.slack)


@jit
def clear(address: int) -> None:
    _begin_epoch(address, FRAMES_START)
    _adopt_epoch(address)


@jit
def _read_contents(address: int, sizes: int, places: int, window: int, pieces: int) -> None:
    """Read each partition's bytes to its place in memory."""
    journal, end = journal_at(address), journal_at(address).end
    windows.window_at(window).buffer = journal.buffer
    rewind(address, journal.start)
    while journal.end < end and not journal.failure:
        base = journal.end
        journal.failure = windows.read(address, window, base, end)
        count = 0 if journal.failure else windows.follow(address, window, pieces)
        if not journal.failure and (count == windows.INVALID or journal.end == base):
            store64(journal.file + _FAILED_AT, journal.end)
            journal.failure = DAMAGED
        for index in range(count):
            piece = frames.piece_at(pieces + index * PIECE_BYTES)
            nbytes = min(widen(piece.nbytes), load64(sizes + 8 * piece.partition) - piece.kept)
            if nbytes > 0:
                target = load64(places + 8 * piece.partition) + piece.kept
                copy(target, journal.buffer + piece.place, nbytes)


@jit
def _rewrite(address: int, sizes: int, kept: int, places: int, pieces: int) -> None:
    journal, partition = journal_at(address), 0
    while partition < journal.partitions and not journal.failure:
        count, partition = plan(address, journal.batch, sizes, kept, partition, pieces)
        for index in range(count):
            piece = frames.piece_at(pieces + index * PIECE_BYTES)
            source = load64(places + 8 * piece.partition) + piece.kept
            copy(journal.buffer + piece.place, source, piece.nbytes)
        append_batch(address, partition == journal.partitions)


@jit
def compact_if_due(address: int) -> None:
    journal = journal_at(address)
    if not journal.failure and journal.end - journal.start > 2 * journal.live + journal.slack:
        compact(address)


@jit
def compact(address: int) -> None:
    """Compact at the end of a commit. If there is no memory for it, a later commit tries again."""
    journal = journal_at(address)
    if not journal.live:
        clear(address)
        return
    column = 8 * journal.partitions
    memory = _calloc(_WINDOW_BYTES + MOST_PIECES * PIECE_BYTES + 3 * column + journal.live, 1)
    if not memory:
        return
    pieces = memory + _WINDOW_BYTES
    sizes = pieces + MOST_PIECES * PIECE_BYTES
    kept, places, place = sizes + column, sizes + 2 * column, sizes + 3 * column
    copy(sizes, journal.sizes, column)
    for partition in range(journal.partitions):
        store64(places + 8 * partition, place)
        place += load64(sizes + 8 * partition)

    # A full frame wastes less than a thirty-second of itself, and the first and last two blocks.
    fits = FRAMES_START + journal.live + journal.live // 32 + 4 * BLOCK <= journal.start
    start = FRAMES_START if fits else journal.end
    _read_contents(address, sizes, places, memory, pieces)
    _begin_epoch(address, start)
    _rewrite(address, sizes, kept, places, pieces)
    _free(memory)
    _adopt_epoch(address)
