"""What the tests of the store share."""

import contextlib
import os
from pathlib import Path

import numpy as np

import warpstore as ws
from warpstore.runtime.kernel import own_kernel
from warpstore.store import compaction, inspection, manifest
from warpstore.store import format as store_format
from warpstore.store.folder import Folder

PLAYER = Path(__file__).with_name("store") / "player.cu"
GET, PUT, ERASE = range(3)
SMALL = {"cache": "32KiB", "staging": "1MiB"}


def shrink_segments(setter=setattr):
    """Use segments of 16 KiB and no slack, so that a few hundred rows cause compactions."""
    setter(store_format, "SEGMENT_BYTES", 1)
    setter(compaction, "SLACK", 0)
    setter(manifest, "FEWEST_CHANGE_BYTES", 256)


def create(path, dev, shape=(16,), dtype="uint32", **options):
    return ws.Store.create(path, dtype=dtype, shape=shape, device=dev, **SMALL | options)


def reopen(path, dev, **options):
    return ws.Store.open(path, device=dev, **SMALL | options)


def noise(store, count, seed=0):
    nbytes = count * int(np.prod(store.shape)) * store.dtype.itemsize
    data = np.random.default_rng(seed).integers(1, 256, nbytes, dtype="uint8")
    return data.view(store.dtype).reshape(count, *store.shape)


def as_dict(keys, rows):
    return {int(key): np.asarray(row).tobytes() for key, row in zip(keys, rows, strict=True)}


def fill(store, keys, seed=0):
    """Put random rows, and return them by key."""
    store.put(keys := np.asarray(keys, "uint64"), rows := noise(store, len(keys), seed))
    return as_dict(keys, rows)


def items(store):
    keys, rows = (each.numpy() for each in store.range())
    assert (keys[1:] > keys[:-1]).all()
    assert len(keys) == len(store)
    return as_dict(keys, rows)


def stored(path):
    """Return the verified contents and the encoded tag, with no device."""
    with contextlib.closing(Folder(str(path), writes=False)) as folder:
        inspection.verify(folder, lambda *progress: None)
        geometry, found, rows = folder.geometry, {}, Path(path, "rows").read_bytes()
        for segment in np.flatnonzero(folder.manifest.counts).tolist():
            keys = folder.entries(segment)["key"].tolist()
            for slot in folder.manifest.live(segment).tolist():
                start = (segment * geometry.slots + slot) * geometry.row_bytes
                found[keys[slot]] = rows[start : start + geometry.row_bytes]
        return found, folder.manifest.tag


def flip(file, position):
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, position)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 4]), position)


def folder_bytes(path):
    return sum(each.stat().st_size for each in path.iterdir())


def play(store, calls, keys, rows=None, *, block=32, stream=None):
    """Run a thread for each line of `keys`. Return the rows after the calls, and the results."""
    dev = store._state.device
    keys = np.asarray(keys, "uint64")
    keys = keys.reshape(len(keys), -1)
    rows = noise(store, keys.size, seed=99) if rows is None else rows
    calls = dev.asarray(np.broadcast_to(np.asarray(calls, "uint8"), keys.shape))
    rows, results = dev.asarray(rows), dev.zeros(keys.shape, bool)
    given = calls, dev.asarray(keys), *keys.shape, rows, rows.nbytes // keys.size, results
    kernel = own_kernel(dev, PLAYER, "play")
    kernel.launch(-(-len(keys) // block), block, store, *given, stream=stream)
    return rows, results
