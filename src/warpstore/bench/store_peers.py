"""RocksDB and LMDB, through their Python packages, at their best for whole batches.

Each batch is sorted first, which makes both faster, and no Python code runs for a single key. Their
rows start and end on the host, so they are spared the copies to and from a GPU.
"""

import collections
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from warpstore.bench.rows import WORD

Keys = NDArray[np.uint64]
Rows = NDArray[np.uint32]

_MAP_BYTES = 1 << 40


class Peer(Protocol):
    name: str

    def put(self, keys: Keys, rows: Rows) -> None:
        """Write distinct keys atomically, and return when they are durable."""

    def compact(self) -> None:
        """Do any maintenance that makes reads faster. It is not timed."""

    def get(self, keys: Keys) -> Rows: ...

    def close(self) -> None: ...


class Lmdb:
    name = "LMDB, putmulti"

    def __init__(self, path: Path) -> None:
        import lmdb

        self._database: Any = lmdb.open(str(path), map_size=_MAP_BYTES, sync=True, meminit=False)

    def put(self, keys: Keys, rows: Rows) -> None:
        with self._database.begin(write=True) as transaction:
            transaction.cursor().putmulti(zip(*_in_order(keys, rows), strict=True))

    def compact(self) -> None:
        """Do nothing, since LMDB has no compaction."""

    def get(self, keys: Keys) -> Rows:
        """Read key by key, which is faster than a cursor's getmulti."""
        order = np.argsort(keys)
        with self._database.begin() as transaction:
            return _as_asked(map(transaction.get, _as_bytes(keys[order])), order)

    def close(self) -> None:
        self._database.close()


class RocksBatches:
    name = "RocksDB, WriteBatch"

    def __init__(self, path: Path) -> None:
        import rocksdict

        self._path, self._rocks = path, rocksdict
        self._options = options = rocksdict.Options(raw_mode=True)
        options.increase_parallelism(16)
        options.set_compression_type(rocksdict.DBCompressionType.none())  # the rows are noise
        options.set_write_buffer_size(1 << 30)
        options.set_allow_mmap_reads(True)
        options.set_level_zero_slowdown_writes_trigger(64)
        options.set_level_zero_stop_writes_trigger(128)
        self._database: Any = rocksdict.Rdict(str(path), options)

    def put(self, keys: Keys, rows: Rows) -> None:
        batch, durably = self._rocks.WriteBatch(raw_mode=True), self._rocks.WriteOptions()
        durably.sync = True
        collections.deque(map(batch.put, *_in_order(keys, rows)), maxlen=0)
        self._database.write(batch, durably)

    def compact(self) -> None:
        self._database.flush()
        self._database.compact_range(None, None)

    def get(self, keys: Keys) -> Rows:
        order = np.argsort(keys)
        return _as_asked(self._database.get(_as_bytes(keys[order])), order)

    def close(self) -> None:
        self._database.close()


class RocksFiles(RocksBatches):
    name = "RocksDB, ingesting files"

    def put(self, keys: Keys, rows: Rows) -> None:
        writer, path = self._rocks.SstFileWriter(self._options), self._path.with_suffix(".sst")
        writer.open(str(path))
        collections.deque(map(writer.__setitem__, *_in_order(keys, rows)), maxlen=0)
        writer.finish()
        moving = self._rocks.IngestExternalFileOptions()
        moving.set_move_files(True)
        self._database.ingest_external_file([str(path)], moving)
        path.unlink(missing_ok=True)


PEERS: list[Callable[[Path], Peer]] = [Lmdb, RocksBatches, RocksFiles]


def _as_bytes(keys: Keys) -> list[bytes]:
    """Return the keys as big-endian bytes, which sort as the numbers do."""
    return keys.astype(">u8").view("V8").tolist()  # type: ignore[no-any-return]


def _in_order(keys: Keys, rows: Rows) -> tuple[list[bytes], list[bytes]]:
    order = np.argsort(keys)
    return _as_bytes(keys[order]), rows.view(f"V{rows[0].nbytes}").ravel()[order].tolist()


def _as_asked(values: Iterable[bytes], order: NDArray[np.intp]) -> Rows:
    joined = b"".join(values)
    rows = np.empty(len(order), f"V{len(joined) // len(order)}")
    rows[order] = np.frombuffer(joined, rows.dtype)
    return rows.view(WORD).reshape(len(order), -1)
