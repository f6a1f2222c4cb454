"""Describing and verifying a log's file. It needs no device, and changes nothing."""

import errno

import numpy as np

from warpstore.errors import CorruptionError, StorageError
from warpstore.io.datafile import DataFile
from warpstore.log.format import FRAMES_START, VERSION, is_log
from warpstore.log.replay import Replay
from warpstore.sizes import format_size

_TRIES = 4


def describe(file: DataFile) -> list[tuple[str, str]] | None:
    """Return labels and values, or None if it is no log. Raise CorruptionError if it is damaged."""
    if not is_log(file.read(0, FRAMES_START)):
        return None
    replay = _replay(file)
    description, sizes = replay.description, replay.sizes
    ending = "closed cleanly" if replay.superblock.closed else "still open, or left by a crash"
    return [
        ("format", f"log, version {VERSION}"),
        ("kind", description.kind),
        ("durability", description.durability),
        ("partitions", f"{description.partitions:,}, {np.count_nonzero(sizes):,} of them in use"),
        ("capacity", f"{description.capacity:,} bytes each"),
        ("contents", f"{sizes.sum():,} bytes, at most {sizes.max():,} in one partition"),
        ("file", format_size(replay.file_bytes)),
        ("state", f"intact; {ending}"),
    ]


def _replay(file: DataFile) -> Replay:
    """Replay with no lock. A writer can make the file look damaged, so an error must repeat.

    The header must repeat too, since compactions bring the journal back to the same offsets.
    """
    last_failure = None
    for _ in range(_TRIES):
        try:
            replay = Replay(file)
            replay.run()
        except (CorruptionError, StorageError) as error:
            failure = str(error), file.read(0, FRAMES_START)
            if failure == last_failure:
                raise
            last_failure = failure
        else:
            return replay
    raise StorageError(errno.EBUSY, "it is being written too fast to be read", file.path)
