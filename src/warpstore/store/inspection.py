"""What a store holds, with every live row verified. Needs no device, and changes nothing."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.io import checksum
from warpstore.native.decorators import jit
from warpstore.sizes import format_size
from warpstore.store import tags
from warpstore.store.folder import Folder
from warpstore.store.format import KEYS, LOG, ROWS, VERSION, damage


def describe(path: str, progress: Callable[[str, int, int], None]) -> list[tuple[str, str]]:
    """Verify a store, and return its labelled facts. Raise CorruptionError if it is damaged."""
    with contextlib.closing(Folder(path, writes=False)) as folder:
        verify(folder, progress)
        manifest, geometry = folder.manifest, folder.geometry
        nbytes = sum(Path(path, name).stat().st_size for name in (LOG, KEYS, ROWS))
        ending = "closed cleanly" if folder.log.was_closed else "left by a crash"
        return [
            ("format", f"store, version {VERSION}"),
            ("rows", f"{geometry}, {geometry.row_bytes:,} bytes each"),
            ("keys", f"{manifest.size:,}"),
            ("tag", tags.abridged(manifest.tag)),
            ("live rows", format_size(manifest.size * geometry.row_bytes)),
            ("folder", format_size(nbytes)),
            ("state", folder.suspected_loss() or f"intact; {ending}"),
        ]


def verify(folder: Folder, progress: Callable[[str, int, int], None]) -> None:
    manifest, row_bytes = folder.manifest, folder.geometry.row_bytes
    keys, done = np.empty(manifest.size, np.uint64), 0
    damaged, first_damaged = 0, None
    for segment in np.flatnonzero(manifest.counts).tolist():
        progress("Verifying", done, len(keys))
        live = manifest.live(segment)
        entries, start = folder.entries(segment)[live], segment * folder.geometry.slots * row_bytes
        nbytes = (int(live[-1]) + 1) * row_bytes
        rows = np.frombuffer(folder.rows.read(start, nbytes).ljust(nbytes, b"\0"), np.uint8)
        keys[done:][: len(live)] = entries["key"]
        sums = _checksums(keys[done:].ctypes.data, rows.ctypes.data, row_bytes, live)
        bad = np.flatnonzero(sums != entries["sum"])
        if len(bad) and not damaged:
            first_damaged = start + int(live[bad[0]]) * row_bytes, entries["key"][bad[0]]
        damaged += len(bad)
        done += len(live)
    if first_damaged:
        offset, key = first_damaged
        what = (
            f"{damaged:,} of {len(keys):,} rows fail their checksums, first that of the key {key}"
        )
        raise damage(folder.path, ROWS, offset, what)
    keys.sort()
    if repeated := np.count_nonzero(keys[1:] == keys[:-1]):
        raise damage(folder.path, KEYS, 0, f"{repeated:,} of its keys are there twice")


@jit
def _checksums(keys: int, rows: int, row_bytes: int, slots: NDArray[np.intp]) -> NDArray[np.uint32]:
    sums = np.empty(len(slots), np.uint32)
    for index in range(len(slots)):
        of_key = checksum.crc32c(keys + 8 * index, 8)
        sums[index] = checksum.extend(of_key, rows + slots[index] * row_bytes, row_bytes)
    return sums
