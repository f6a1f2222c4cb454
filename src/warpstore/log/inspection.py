"""What a log's file holds, with every frame verified. Needs no device, and changes nothing."""

import errno

import numpy as np

from warpstore.errors import CorruptionError, StorageError
from warpstore.io.datafile import DataFile
from warpstore.log.format import FRONT, VERSION, is_log
from warpstore.log.replay import Replay
from warpstore.sizes import format_size

_TRIES = 4


def describe(file: DataFile) -> list[tuple[str, str]] | None:
    """Labels and values, or None for a file of another kind. CorruptionError if it is damaged."""
    if not is_log(file.read(0, FRONT)):
        return None
    replay = _replay(file)
    description, sizes = replay.description, replay.sizes
    ending = "closed cleanly" if replay.anchor.closed else "still open, or left by a crash"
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
    """It takes no lock, so a writer can make the file look damaged, but not twice alike."""
    last_complaint = None
    for _ in range(_TRIES):
        try:
            replay = Replay(file)
            replay.run()
        except (CorruptionError, StorageError) as error:
            if str(error) == last_complaint:
                raise
            last_complaint = str(error)
        else:
            return replay
    raise StorageError(errno.EBUSY, "it is being written too fast to be read", file.path)
