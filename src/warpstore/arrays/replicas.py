"""Comparing a set's replicas, and choosing the authoritative one if they differ."""

import contextlib
import os
import secrets
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from warpstore.arrays import multifile
from warpstore.arrays.multifile import Member
from warpstore.errors import FormatError
from warpstore.io import datafile
from warpstore.io.atomic_create import sync_folder
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming

_CHUNK_BYTES = 1 << 20
_SAMPLED_CHUNKS = 64
_BLOCK = 4096
_TICK_NS = 10_000_000  # the longest, of the clock that gives files their times
_UNDO_RECORD = struct.Struct("<2Q")  # a position in the file, and how many bytes follow


def readable(members: Sequence[Member]) -> Sequence[Member]:
    """Return all of them if they are equal, or after a crash just one, so that reads repeat."""
    if any(each.label.unfinished for each in members):
        return [_trusted(members)]
    try:
        _require_equal(members, may_sample=True)
    except FormatError:
        now = multifile.assemble([each.file for each in members])
        if [each.label for each in now] == [each.label for each in members]:
            raise
        return [_trusted(now)]  # a writer has come meanwhile
    return members


def prepare_for_writing(members: Sequence[Member]) -> None:
    """Make them equal after a crash. If there was none, refuse any that differ."""
    if not any(each.label.unfinished for each in members):
        return _require_equal(members, may_sample=False)
    reference = _trusted(members)
    for other in members:
        if other is not reference:
            for chunk in _save_differences(reference, other):
                other.file.write(chunk.start, _read(reference, chunk))
    datafile.sync(each.file for each in members)


@contextlib.contextmanager
def sealing(files: Sequence[DataFile]) -> Iterator[int]:
    """Yield a stamp that records a modification time, and set that time after the block.

    Any later write to a replica changes its time. Only its owner may set one, so it may fail.
    """
    with contextlib.suppress(OSError):
        os.utime(files[0].descriptor)  # now, by the file system's clock
    modified = _status(files[0]).st_mtime_ns - 1  # a write in this tick must change it too
    for file in files:
        modified = _set_modified(file, modified)
    yield secrets.randbits(32) << 32 | _seal(modified)
    for file in files:
        _set_modified(file, modified)


def _set_modified(file: DataFile, nanoseconds: int) -> int:
    """Return the time as the file system has rounded it."""
    with contextlib.suppress(OSError):
        os.utime(file.descriptor, ns=(_status(file).st_atime_ns, nanoseconds))
        return _status(file).st_mtime_ns
    return nanoseconds


def _seal(modified: int) -> int:
    return zlib.crc32(struct.pack("<q", modified))


def _is_sealed(member: Member) -> bool:
    return member.label.stamp & 0xFFFFFFFF == _seal(_status(member.file).st_mtime_ns)


def _ctime(member: Member) -> int:
    return _status(member.file).st_ctime_ns


def _status(file: DataFile) -> os.stat_result:
    with naming(file.path):
        return os.fstat(file.descriptor)


def _trusted(members: Sequence[Member]) -> Member:
    """Choose the authoritative replica. After a crash, any has all that was flushed.

    One that has been restored or edited since has a later ctime than the rest, whatever its label.
    """
    return min(members, key=lambda each: (each.label.unfinished, _ctime(each)))


def _require_equal(members: Sequence[Member], *, may_sample: bool) -> None:
    """Compare each replica that may have been written since the set was closed with another."""
    reference = min(members, key=lambda each: (not _is_sealed(each), _ctime(each)))
    for other in members:
        # A copy that overlapped the close can have the seal and older data. Its ctime is later.
        if other is reference or (
            _is_sealed(other) and _ctime(other) - _ctime(reference) <= _TICK_NS
        ):
            continue
        # If both have the seal or neither, they have most likely just been moved or copied.
        is_suspect = _is_sealed(reference) and not _is_sealed(other)
        chunks = _chunks(reference, sampled=may_sample and not is_suspect)
        if any(_read(reference, each) != _read(other, each) for each in chunks):
            raise FormatError(
                f"the replicas {reference.file.path!r} and {other.file.path!r} differ: "
                f"{repr(other.file.path) if is_suspect else 'one'} was "
                "written alone or restored from a copy. Nothing was changed; "
                "open the right one by its path, and copy it into a new set"
            )


def _save_differences(reference: Member, other: Member) -> list[range]:
    """Save to disk the blocks that `other` is about to lose, and list the chunks that differ."""
    chunks, undo = [], None
    with contextlib.ExitStack() as stack:
        for chunk in _chunks(reference, sampled=False):
            if (new := _read(reference, chunk)) == (old := _read(other, chunk)):
                continue
            chunks.append(chunk)
            for at in range(0, len(old), _BLOCK):
                block = old[at : at + _BLOCK]
                if block != new[at : at + _BLOCK] and block.count(0) < len(block):
                    undo = undo or stack.enter_context(_undo_file(other.file))
                    undo.write(_UNDO_RECORD.pack(chunk.start + at, len(block)) + block)
    return chunks


@contextlib.contextmanager
def _undo_file(replica: DataFile) -> Iterator[BinaryIO]:
    """Create an undo file, which is on the disk after the block, or removed if anything fails."""
    own = Path(replica.path).resolve()
    is_writable = os.access(own.parent, os.W_OK, effective_ids=True)
    folder = own.parent if is_writable else Path(tempfile.gettempdir())
    with naming(str(folder)), contextlib.ExitStack() as on_failure:
        descriptor, path = tempfile.mkstemp(".undo", f".warpstore-{own.name[:50]}-", folder)
        on_failure.callback(os.unlink, path)
        with os.fdopen(descriptor, "wb") as undo:
            yield undo
            undo.flush()
            os.fsync(descriptor)
        sync_folder(folder)
        on_failure.pop_all()


def _chunks(member: Member, sampled: bool) -> Iterator[range]:
    end = member.layout.offset + member.layout.nbytes
    starts = range(member.layout.offset, end, _CHUNK_BYTES)
    stride = max(-(-len(starts) // _SAMPLED_CHUNKS), 1) if sampled else 1
    return (range(start, min(start + _CHUNK_BYTES, end)) for start in starts[::stride])


def _read(member: Member, chunk: range) -> bytes:
    return member.file.read(chunk.start, len(chunk))
