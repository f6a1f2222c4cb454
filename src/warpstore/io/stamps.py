"""Advancing the generation stamps in a multi-file set's labels at each flush. Native code.

docs/reference/set-format.md has the format, and arrays/multifile_writer.py sets up the state. A
step increments the stamp in every member.

Invariants
- A step begins only once every member has synced the previous one, so a crash leaves them at most
  one step apart.
- A flush that follows a write takes two steps, so a copy from before it is further behind.
"""

import errno

import numpy as np

from warpstore.io import mutex, syscalls
from warpstore.io.file_table import FAILED_AT, RECORD_BYTES, SIZE, TRAFFIC, TRAFFIC_BYTES, WRITES
from warpstore.io.statuses import WRITING, status_of
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import load8, load64, store32, store64

LABEL_BYTES = 64
ALL_STEPS = 3  # in one flush: two steps, and the sync of the second
STATE = np.dtype(
    [
        ("lock", "i8"),
        ("members", "i8"),  # the address of an array of MEMBER
        ("count", "i8"),
        ("stamp", "i8"),
        ("writes", "i8"),  # the members' total write count when the last flush began
        ("steps_left", "i8"),  # steps still to take
        ("unwritten", "i8"),  # some member may lack the current stamp
        ("unsynced", "i8"),
    ]
)
MEMBER = np.dtype(
    [
        ("record", "i8"),
        ("header_crc", "i8"),
        ("label", f"V{LABEL_BYTES}"),
        ("found", f"V{LABEL_BYTES}"),  # a buffer for the label read from the file
    ]
)

_RECORD, _HEADER_CRC, _LABEL, _FOUND = 0, 8, 16, 16 + LABEL_BYTES
_MEMBER_BYTES = MEMBER.itemsize
_STAMP, _PREVIOUS_STAMP, _CRC = 16, 24, 48  # in a label
_ONES, _ZLIB_POLYNOMIAL = 0xFFFFFFFF, 0xEDB88320
_ESTALE = errno.ESTALE
_LOCK_SLEEP_MICROSECONDS = 50
_state_at = intrinsics.record_at(STATE)


@jit
def flush(address: int, max_steps: int) -> int:
    """Take up to `max_steps` of the steps that the set's writes require, and return a status.

    A caller that takes one step at a time can sync the members in parallel between steps.
    """
    state, status = _state_at(address), 0
    mutex.acquire(address, _LOCK_SLEEP_MICROSECONDS)
    writes = _count_writes(address)
    if writes != state.writes:
        state.writes, state.steps_left = writes, 2
    for _ in range(max_steps):
        status = _write_labels(address) or _sync_labels(address)
        if status or not state.steps_left:
            break
        status = _step(address)
        if status:
            break
    mutex.release(address)
    return status


@inlined
def _members(address: int) -> range:
    state = _state_at(address)
    return range(state.members, state.members + state.count * _MEMBER_BYTES, _MEMBER_BYTES)


@inlined
def _count_writes(address: int) -> int:
    total = 0
    for member in _members(address):
        for line in range(TRAFFIC, RECORD_BYTES, TRAFFIC_BYTES):
            total += load64(load64(member + _RECORD) + line + WRITES)
    return total


@inlined
def _step(address: int) -> int:
    state = _state_at(address)
    for member in _members(address):
        record, found = load64(member + _RECORD), member + _FOUND
        status, position = syscalls.check_writable(record), load64(record + SIZE) - LABEL_BYTES
        if status:
            return status
        # Do not stamp a stale copy that has replaced the member: it would then appear current.
        was_read = not syscalls.read(record, position, LABEL_BYTES, found)
        if was_read and load64(found + _STAMP) != state.stamp:
            store64(record + FAILED_AT, position)
            return status_of(record, WRITING, _ESTALE)
    state.stamp += 1
    state.steps_left -= 1
    state.unwritten = state.unsynced = 1
    return _write_labels(address)


@jit
def _write_labels(address: int) -> int:
    state, status = _state_at(address), 0
    if state.unwritten:
        for member in _members(address):
            record, label = load64(member + _RECORD), member + _LABEL
            store64(label + _STAMP, state.stamp)
            store64(label + _PREVIOUS_STAMP, state.stamp - 1)
            store32(label + _CRC, _crc32(load64(member + _HEADER_CRC), label, _CRC))
            position = load64(record + SIZE) - LABEL_BYTES
            status = syscalls.write(record, position, LABEL_BYTES, label) or status
        state.unwritten = status
    return status


@inlined
def _sync_labels(address: int) -> int:
    state, status = _state_at(address), 0
    if state.unsynced:
        for member in _members(address):
            status = syscalls.sync(load64(member + _RECORD)) or status
        state.unsynced = status
    return status


@inlined
def _crc32(earlier: int, address: int, nbytes: int) -> int:
    """Continue zlib's CRC, which native code cannot call, over a few more bytes."""
    crc = earlier ^ _ONES
    for offset in range(nbytes):
        crc ^= load8(address + offset)
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * _ZLIB_POLYNOMIAL
    return crc ^ _ONES
