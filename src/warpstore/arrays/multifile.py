"""The files of stripes and replicas. See docs/reference/set-format.md."""

import secrets
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.formats import npy
from warpstore.arrays.formats.npy import Layout
from warpstore.errors import FormatError, UnsupportedError
from warpstore.io.atomic_create import FileSpec
from warpstore.io.datafile import DataFile
from warpstore.io.volume import Segment

VERSION = 1
MOST_MEMBERS = 256
STRIPE_MAGIC = b"\x93STRIP"  # in place of NumPy's, so that nothing takes a stripe for the array

_MAGIC = b"WARPSSET"
_FIELDS = struct.Struct("<16s2QI2H?7x")
_ENDING = struct.Struct("<2I8s")  # checksum, version and magic, which every version will end with
_LABEL_BYTES = _FIELDS.size + _ENDING.size
_BLOCK = 4096
_LARGEST_STRIPE = 64 * 1024
_MOST_REREADS = 100  # of labels that a writer elsewhere keeps changing


class Label(NamedTuple):
    identity: bytes
    stamp: int  # new each time that a writer opens, flushes or closes the set
    previous_stamp: int
    stripe_bytes: int  # zero in a replica
    position: int
    members: int
    unfinished: bool  # a writer has it open, or it may lack writes that another member has


class Member(NamedTuple):
    file: DataFile
    label: Label
    layout: Layout


def file_specs(
    paths: Sequence[str], shape: tuple[int, ...], dtype: np.dtype[Any], *, striped: bool
) -> list[FileSpec]:
    if not 1 <= len(paths) <= MOST_MEMBERS:
        raise ValueError(f"a set has from 1 to {MOST_MEMBERS} paths, not {len(paths)}")
    header = npy.header(shape, dtype)
    layout, stripe_bytes = Layout(len(header), shape, dtype), 0
    if striped:
        header = STRIPE_MAGIC + header[len(STRIPE_MAGIC) :]
        # A small array is spread too.
        fair = max(layout.nbytes // (4 * len(paths)), _BLOCK)
        stripe_bytes = min(1 << fair.bit_length() - 1, _LARGEST_STRIPE)
    label = Label(
        secrets.token_bytes(16), secrets.randbits(64), 0, stripe_bytes, 0, len(paths), True
    )
    end = _label_position(layout, label)
    return [
        FileSpec(
            path, end + _LABEL_BYTES, {0: header, end: pack(label._replace(position=n), header)}
        )
        for n, path in enumerate(paths)
    ]


def read_member(file: DataFile) -> Member | None:
    """Read a file's label and header. Return None if it is not a member of a set."""
    packed = _read_label(file)
    start = file.read(0, len(STRIPE_MAGIC))
    try:
        labelled = len(packed) == _LABEL_BYTES and packed.endswith(_MAGIC)
        if start == STRIPE_MAGIC and not labelled:
            raise FormatError("it is a stripe that has lost its label, as if cut short")
        if not labelled or start not in (STRIPE_MAGIC, npy.MAGIC):
            return None
        layout = npy.read_header(file.read)
        if start == npy.MAGIC and layout.offset + layout.nbytes >= file.size:
            return None  # what looks like a label is the end of its data
        version = _ENDING.unpack(packed[_FIELDS.size :])[1]
        if version > VERSION:
            raise UnsupportedError(
                f"it is in a set of version {version}, and this warpstore reads up to version "
                f"{VERSION}; upgrade warpstore"
            )
        label = Label(*_FIELDS.unpack_from(packed))
        if packed != pack(label, file.read(0, layout.offset)) or label.position >= label.members:
            raise FormatError("its header or its label is damaged")
        if _label_position(layout, label) + _LABEL_BYTES != file.size:
            raise FormatError("it is damaged: its size is not the one that it was made with")
    except FormatError as error:
        raise type(error)(f"cannot open {file.path!r}: {error}") from None
    return Member(file, label, layout)


def assemble(files: Sequence[DataFile]) -> list[Member]:
    """Return the members in order. Raise FormatError unless they are one whole, consistent set."""
    members = _read_members(files)
    first = members[0]
    by_position: dict[int, Member] = {}
    for member in members:
        path = member.file.path
        if member.label.identity != first.label.identity:
            raise FormatError(f"{path!r} and {first.file.path!r} are members of different sets")
        if (duplicate := by_position.setdefault(member.label.position, member)) is not member:
            raise FormatError(
                f"{path!r} and {duplicate.file.path!r} are the same member of their set"
            )
    if missing := [n + 1 for n in range(first.label.members) if n not in by_position]:
        advice = "" if first.label.stripe_bytes else "; one replica can be read alone, by its path"
        raise FormatError(
            f"the set of {first.file.path!r} has {first.label.members} members, "
            f"and these are missing: {', '.join(map(str, missing))}{advice}"
        )
    return _consistent([by_position[n] for n in range(len(members))])


def segment(members: Sequence[Member]) -> Segment:
    _, label, layout = members[0]
    files = tuple(each.file for each in members)
    return Segment(files, layout.offset, layout.nbytes, label.stripe_bytes)


def newest(members: Sequence[Member]) -> Member:
    stamps = {each.label.stamp for each in members}
    return next((each for each in members if each.label.previous_stamp in stamps), members[0])


def pack(label: Label, header: bytes) -> bytes:
    fields = _FIELDS.pack(*label)
    return fields + _ENDING.pack(zlib.crc32(header + fields), VERSION, _MAGIC)


def _read_members(files: Iterable[DataFile]) -> list[Member]:
    return [read_member(file) or _refuse_non_member(file) for file in files]


def _read_label(file: DataFile) -> bytes:
    """Read until two reads agree, since one that meets a write may get a part of each label."""
    position, packed = max(file.size - _LABEL_BYTES, 0), b""
    for _ in range(_MOST_REREADS):
        last, packed = packed, file.read(position, _LABEL_BYTES)
        if packed == last:
            break
    return packed


def _consistent(members: list[Member]) -> list[Member]:
    """Refuse members more than a step apart, unless a writer elsewhere is stepping them all."""
    first = members
    for _ in range(_MOST_REREADS):
        ahead = newest(members)
        accepted = ahead.label.stamp, ahead.label.previous_stamp
        if not (
            outlier := next((each for each in members if each.label.stamp not in accepted), None)
        ):
            return members
        last, members = members, _read_members(each.file for each in members)
        if members == last:
            break
        if all(new.label != old.label for new, old in zip(members, first, strict=True)):
            return members
    assert outlier is not None
    raise FormatError(
        f"{outlier.file.path!r} and {ahead.file.path!r} are from different times: "
        "one is a copy, and the set has had a writer or a flush since"
    )


def _label_position(layout: Layout, label: Label) -> int:
    """Return where the label starts: in a block of its own, which no write of data shares."""
    nbytes = layout.nbytes
    if label.stripe_bytes:
        nbytes = -(-nbytes // (label.stripe_bytes * label.members)) * label.stripe_bytes
    return -(-(layout.offset + nbytes) // _BLOCK) * _BLOCK


def _refuse_non_member(file: DataFile) -> Member:
    raise FormatError(
        f"{file.path!r} is no member of a striped or replicated set, or it is cut short; "
        "to join separate arrays, open each and use concatenate"
    )
