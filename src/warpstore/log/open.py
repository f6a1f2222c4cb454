"""Creating a log, and recovering one from its file."""

import contextlib
import errno
import operator
from collections.abc import Iterator
from pathlib import Path

from warpstore.io.atomic_create import FileSpec, created, sync_folder
from warpstore.io.datafile import DataFile
from warpstore.log.format import (
    FRAMES_START,
    LARGEST_CAPACITY,
    MOST_PARTITIONS,
    Description,
    new_header,
)
from warpstore.log.state import LogState
from warpstore.log.writer import new_epoch
from warpstore.runtime.device import Device
from warpstore.runtime.queue import runtime_of
from warpstore.sizes import format_size, parse_size

_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM


def describe(partitions: int, capacity: int | str, kind: str, durability: str) -> Description:
    """Check the arguments of Log.create, and return them as the file stores them."""
    if isinstance(partitions, bool) or not hasattr(partitions, "__index__"):
        raise TypeError(f"partitions is a whole number, not {partitions!r}")
    if not 1 <= (partitions := operator.index(partitions)) <= MOST_PARTITIONS:
        raise ValueError(f"a log has from 1 to {MOST_PARTITIONS} partitions, not {partitions}")
    if not 1 <= (capacity := parse_size(capacity)) <= LARGEST_CAPACITY:
        largest = format_size(LARGEST_CAPACITY)
        raise ValueError(f"a partition's capacity is from 1 B to {largest}, not {capacity} B")
    if kind not in ("thread", "shared"):
        raise ValueError(f"kind must be 'thread' or 'shared', not {kind!r}")
    if durability not in ("always", "on_commit"):
        raise ValueError(f"durability must be 'always' or 'on_commit', not {durability!r}")
    return Description(kind == "shared", durability == "always", partitions, capacity)


@contextlib.contextmanager
def create(
    path: str, description: Description, overwrite: bool, device: Device
) -> Iterator[LogState]:
    """Yield a new log. Its file gets its name if the block succeeds."""
    file_spec = FileSpec(path, FRAMES_START, {0: new_header(description, new_epoch())})
    with contextlib.ExitStack() as on_failure:
        runtime_of(device).raise_errors()
        with created([file_spec], overwrite=overwrite) as (file,):
            on_failure.callback(file.close)
            yield _transfer_file(LogState(device, file, is_new=True), on_failure)
        on_failure.pop_all()


@contextlib.contextmanager
def recover(path: str, device: Device) -> Iterator[LogState]:
    """Yield the log in a file, read-only if it cannot be written. A failed block closes it."""
    with contextlib.ExitStack() as on_failure:
        runtime_of(device).raise_errors()  # which closes a log that has been collected
        file = DataFile(path)
        on_failure.callback(file.close)
        read_only_errno = 0
        try:
            file.add_writer()
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
            read_only_errno = error.errno
            file.lock_shared()
        else:
            on_failure.callback(file.remove_writer)
            file.require_name(path)
            # Its creator may have been killed before it synced the name.
            with contextlib.suppress(PermissionError):
                sync_folder(Path(path).resolve().parent)
        state = LogState(device, file, is_new=False, read_only_errno=read_only_errno)
        yield _transfer_file(state, on_failure)
        on_failure.pop_all()


def _transfer_file(state: LogState, on_failure: contextlib.ExitStack) -> LogState:
    """Make the state responsible for closing the file."""
    on_failure.pop_all()
    on_failure.callback(state.discard)
    return state
