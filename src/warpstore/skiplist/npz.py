"""Reads and writes a saved list, the .npz file of docs/reference/skiplist-format.md."""

import contextlib
import errno
import functools
import io
import math
import os
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from warpstore.errors import CorruptionError, FormatError, StorageError, UnsupportedError
from warpstore.io import datafile
from warpstore.io.atomic_create import FileSpec, created
from warpstore.io.datafile import DataFile
from warpstore.primitives.columns import MOST_KEYS
from warpstore.skiplist.key_types import KEY_DTYPES, VALUE_BYTES

VERSION = 1
_MEMBERS = "skiplist_version.npy", "keys.npy", "values.npy"
_VERSION, _KEYS, _VALUES = _MEMBERS

_ZIP_MAGIC = b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field that follow
_LONGEST_DESCRIPTOR = 24  # which follows a member that was written to a pipe
_ENCRYPTED = 1
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_LONGEST_HEADER = 1 << 16
_CHUNK = 1 << 20
# Version 3 is version 2 in UTF-8. That changes only the names of fields, which no check looks at.
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}

_Shape = tuple[int, ...]
_Check = Callable[[_Shape, np.dtype[Any]], str | None]  # returns the reason to refuse an array


def write(path: datafile.Path, keys: NDArray[Any], values: NDArray[Any] | None) -> None:
    """Replace `path` atomically and durably, or leave it as it was. A set has no values."""
    path = os.fsdecode(path)
    problem = _keys_problem(keys.shape, keys.dtype) or _nan_problem(keys)
    members: dict[str, Any] = {"skiplist_version": np.uint32(VERSION), "keys": keys}
    if values is not None:
        problem = problem or _values_problem(values.shape, values.dtype, keys.size)
        problem = problem or _description_problem(values.dtype)
        members["values"] = values
    if problem:
        raise ValueError(f"cannot save a list to {path!r}: {problem}")
    # Closed before it takes the name, so that Ctrl-C cannot leave the new list locked.
    with created([FileSpec(path, 0, {})], overwrite=True) as (file,), _Stream(file) as stream:
        try:
            np.savez(stream, **members)
        except ValueError as error:
            # zipfile complains of a member that Ctrl-C left open, which would hide the Ctrl-C.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        datafile.sync([file])


def read(path: datafile.Path) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the keys and the values, in the file's order and the host's byte order."""
    with _Stream(DataFile(path)) as stream:
        archive = _Archive(stream)
        if _VERSION in archive.names:
            archive.check_header(_VERSION, _version_problem)
            version = int(archive.array(_VERSION))
            if version < 1:
                raise archive.format_error(f"there is no version {version}")
            if version > VERSION:
                problem = f"it is of version {version}, and this warpstore reads up to {VERSION}"
                raise archive.format_error(f"{problem}; upgrade warpstore", UnsupportedError)
        # Values under another name must not pass for a set.
        if _KEYS not in archive.names or not set(archive.names) <= set(_MEMBERS):
            found = [name.removesuffix(".npy") for name in archive.names]
            raise archive.format_error(f"it must hold 'keys', and 'values' for a map, not {found}")
        (count,) = archive.check_header(_KEYS, _keys_problem)
        if is_map := _VALUES in archive.names:
            archive.check_header(_VALUES, functools.partial(_values_problem, count=count))
        keys = archive.array(_KEYS)
        if nan_problem := _nan_problem(keys):
            raise archive.format_error(nan_problem)
        return keys, archive.array(_VALUES) if is_map else None


def _version_problem(shape: _Shape, dtype: np.dtype[Any]) -> str | None:
    return "its version is not one integer" if shape or dtype.kind not in "iu" else None


def _keys_problem(shape: _Shape, dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject or dtype.newbyteorder("=") not in KEY_DTYPES:
        return f"its keys are {dtype}, not one of {', '.join(map(str, KEY_DTYPES))}"
    if len(shape) != 1:
        return f"its keys have the shape {shape}, not one axis"
    if shape[0] > MOST_KEYS:
        return f"it has {shape[0]:,} keys, past the limit of {MOST_KEYS:,}"
    return None


def _nan_problem(keys: NDArray[Any]) -> str | None:
    # argmin returns the first NaN, if there is one, and needs no second array.
    if keys.dtype.kind == "f" and keys.size and np.isnan(keys[least := keys.argmin()]):
        return f"key {least} is NaN, which has no place in an order"
    return None


def _values_problem(shape: _Shape, dtype: np.dtype[Any], count: int) -> str | None:
    if dtype.hasobject:
        return "its values are Python objects"
    if dtype.itemsize not in VALUE_BYTES:
        allowed = " or ".join(map(str, VALUE_BYTES))
        return f"its values are {dtype}, of {dtype.itemsize} bytes and not {allowed}"
    if shape != (count,):
        return f"its values have the shape {shape}, and its keys {(count,)}"
    return None


def _description_problem(dtype: np.dtype[Any]) -> str | None:
    """Refuse the dtypes that NumPy writes but cannot read back."""
    try:
        npy.descr_to_dtype(npy.dtype_to_descr(dtype))
    except (TypeError, ValueError):
        return f"a .npy header cannot describe its values, which are {dtype}"
    return None


class _Stream(io.RawIOBase):
    """A data file with a position, as zipfile wants it. Closing it closes the file."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.failure: StorageError | None = None
        self._position, self._size = 0, file.size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a position lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        try:
            data = self.file.read(self._position, left if size < 0 else min(size, left))
        except StorageError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data

    def write(self, data: Any) -> int:
        # A ZipFile that Ctrl-C left open writes when it is collected. By then the file's slot in
        # the file table may be another's.
        if not self.closed:
            self.file.write(self._position, data)
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def flush(self) -> None:
        """Do nothing, even once it is closed, since nothing is buffered."""

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.file.close()


class _Archive:
    """A zip file of arrays, whose directory is known to list all of them by their right names."""

    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        if stream.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            raise self.format_error("it is not an .npz file" if stream.file.size else "it is empty")
        with self._reporting_damage(0, "it is cut short, or its zip directory is wrong"):
            self._zip = zipfile.ZipFile(stream)
        self.names = self._zip.namelist()
        self._check_directory()

    def check_header(self, name: str, check: _Check) -> _Shape:
        with self._open(name) as member:
            outcome = _shape_or_problem(member, self._zip.getinfo(name), check)
            if isinstance(outcome, tuple):
                return outcome
            while member.read(_CHUNK):  # so that a wrong CRC, the likelier cause, comes first
                pass
        raise self.format_error(outcome)

    def array(self, name: str) -> NDArray[Any]:
        """Read a member whose header has been checked."""
        with self._open(name) as member:
            array = npy.read_array(member, allow_pickle=False)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def format_error(self, problem: str, kind: type[FormatError] = FormatError) -> FormatError:
        return kind(f"cannot load a list from {self._stream.file.path!r}: {problem}")

    def _check_directory(self) -> None:
        """Check the directory, which no CRC covers. One wrong length could hide later entries."""
        end = 0
        for entry in sorted(self._zip.infolist(), key=lambda each: each.header_offset):
            self._check_adjacent(end, entry.header_offset)
            end = self._check_entry(entry)
        self._check_adjacent(end, self._zip.start_dir)
        if len(set(self.names)) < len(self.names):
            raise self.format_error("two of its members have the same name")

    def _check_adjacent(self, end: int, next_start: int) -> None:
        if not 0 <= next_start - end <= _LONGEST_DESCRIPTOR:
            offset = max(min(end, next_start), 0)
            raise self._damage(offset, "its zip directory does not match its members")

    def _check_entry(self, entry: zipfile.ZipInfo) -> int:
        """Check a member's entry, and return the position at which the member ends."""
        name, start = entry.filename, entry.header_offset
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in _MOST_GROWTH:
            problem = f"{name!r} is encrypted, or compressed in a way that NumPy does not use"
            raise self.format_error(problem, UnsupportedError)
        if entry.file_size > entry.compress_size * _MOST_GROWTH[entry.compress_type]:
            raise self._damage(start, f"{name!r} claims more bytes than the file holds")
        with self._reporting_damage(start, f"in {name!r}"):
            self._zip.open(entry).close()  # which compares its name with the member's own
            self._stream.seek(start)
            lengths: tuple[int, int] = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        return start + _LOCAL_HEADER.size + sum(lengths) + entry.compress_size

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        entry = self._zip.getinfo(name)
        with (
            self._reporting_damage(entry.header_offset, f"in {name!r}"),
            self._zip.open(entry) as member,
        ):
            yield member

    @contextlib.contextmanager
    def _reporting_damage(self, offset: int, where: str) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            problem = f"it needs a feature that warpstore lacks: {error}"
            raise self.format_error(problem, UnsupportedError) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError) as error:
            # zipfile takes some failed reads for a bad file.
            cause = f"{where}: {str(error) or 'it ends early'}"
            raise self._stream.failure or self._damage(offset, cause) from None

    def _damage(self, offset: int, cause: str) -> CorruptionError:
        error = CorruptionError(f"{self._stream.file.path!r} is damaged: {cause}")
        error.offset = offset
        return error


def _shape_or_problem(member: IO[bytes], entry: zipfile.ZipInfo, check: _Check) -> _Shape | str:
    front = io.BytesIO(member.read(_LONGEST_HEADER))
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, _, dtype = _HEADER_READERS[npy.read_magic(front)](front)
    except Exception:  # NumPy lets through whatever Python's parser raises
        return f"{entry.filename!r} has no .npy header that can be read"
    if bool in map(type, shape):  # which NumPy's own check takes for an integer
        return f"{entry.filename!r} has the shape {shape}"
    if problem := check(shape + dtype.shape, dtype):
        return problem
    # Too few would leave the end of the member unread, and so its CRC unchecked.
    claimed, held = math.prod(shape) * dtype.itemsize, entry.file_size - front.tell()
    if claimed != held:
        return f"the header of {entry.filename!r} claims {claimed:,} bytes, and {held:,} follow"
    return shape + dtype.shape
