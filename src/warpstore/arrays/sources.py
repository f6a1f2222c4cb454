"""The files behind a cache's arrays. Each is open once, however many arrays use it."""

import contextlib
import errno
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays import multifile, multifile_writer, replicas
from warpstore.arrays.formats import suffixes
from warpstore.arrays.formats.npy import Layout
from warpstore.arrays.multifile_writer import SetWriter
from warpstore.arrays.stats import Counts
from warpstore.errors import FormatError, StorageError
from warpstore.io import datafile
from warpstore.io.atomic_create import FileSpec, created
from warpstore.io.datafile import DataFile, Identity
from warpstore.io.volume import Segment

_LARGEST_FILE = 2**62


class Source(NamedTuple):
    """An array in one file, or in one set."""

    layout: Layout
    files: tuple[DataFile, ...]
    segment: Segment
    is_set: bool = False


class Sources:
    """A cache's open files, counted by their users. Callers hold the cache's I/O lock.

    A source stays open for the block that it is given to, and from `hold` until `release`.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock  # the cache's, which is all that a reader of `files` and `closed` holds
        self.closed = Counts()  # of the files that are no longer open
        self._users = Counter[DataFile]()
        self._by_identity: dict[Identity, DataFile] = {}
        self._torn: set[DataFile] = set()  # some writes to them were lost
        self._set_writers: dict[DataFile, SetWriter] = {}  # by their first members

    @property
    def files(self) -> Iterable[DataFile]:
        return self._users.keys()

    @contextlib.contextmanager
    def open(
        self, path: str, find: Callable[[DataFile], Layout], *, writes: bool
    ) -> Iterator[Source]:
        with contextlib.ExitStack() as stack:
            file = self._open_file(path, writes, stack)
            if (member := multifile.read_member(file)) and (writes or member.label.stripe_bytes):
                kind = "stripe" if member.label.stripe_bytes else "replica"
                raise FormatError(
                    f"{path!r} is {kind} {member.label.position + 1} of {member.label.members}; "
                    f"to {'write' if writes else 'read'} the array, open the list of them all"
                )
            yield plain(file, find(file))

    @contextlib.contextmanager
    def open_set(self, paths: Sequence[str], *, writes: bool) -> Iterator[Source]:
        with contextlib.ExitStack() as stack:
            members = multifile.assemble([self._open_file(each, writes, stack) for each in paths])
            if writes and members[0].file.writers == 1:
                self._set_writers[members[0].file] = SetWriter.begin(members)
                self._torn -= {each.file for each in members}
            yield _of_set(members)

    @contextlib.contextmanager
    def create(
        self,
        paths: Sequence[str],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        layout: str | None,
        overwrite: bool,
    ) -> Iterator[Source]:
        """Create the files, which get their names if the block succeeds."""
        if Layout(0, shape, dtype).nbytes > _LARGEST_FILE:
            raise StorageError(errno.EFBIG, f"no file can hold {shape} of {dtype}", paths[0])
        if layout:
            for path in paths:
                suffixes.require_member_name(path)
            file_specs = multifile.file_specs(paths, shape, dtype, striped=layout == "stripe")
        else:
            header = suffixes.header_for(paths[0], shape, dtype)
            whole = Layout(len(header), shape, dtype)
            file_specs = [FileSpec(paths[0], whole.offset + whole.nbytes, {0: header})]
        with contextlib.ExitStack() as stack, created(file_specs, overwrite=overwrite) as files:
            for file in files:
                self._retain_file(file, stack)
                stack.callback(file.remove_writer)
            if layout:
                members = multifile.assemble(files)
                self._set_writers[files[0]] = SetWriter(members)
            yield _of_set(members) if layout else plain(files[0], whole)

    def hold(self, source: Source, *, writes: bool) -> None:
        """Add a user of an open source, which is open for writing if this `writes`."""
        for file in source.files:
            self._users[file] += 1
            file.writers += writes

    def sync(self, files: Iterable[DataFile]) -> None:
        """Sync the files, and record that in the labels of any sets."""
        files = list(files)
        sets_written = [self._set_writers[each] for each in files if each in self._set_writers]
        if sets_written:
            multifile_writer.sync(files, sets_written)
        else:
            datafile.sync(files)

    def release(self, source: Source, *, writes: bool, flushed: bool, drained: bool) -> None:
        """Undo `hold`. Unless the service was `drained`, a file with no other user is leaked."""
        first = source.files[0]
        if not drained and first in self._set_writers:
            self._set_writers[first].leak()
        try:
            if writes and not flushed:
                self._torn.update(source.files)
            elif writes and source.is_set and first.writers == 1 and first not in self._torn:
                self._set_writers[first].finish()
        finally:
            for file in source.files:
                # A write that is stuck in the system may yet land, so its lock stays.
                if writes and (flushed or drained):
                    file.remove_writer()
                self._release_file(file, closes=drained)

    def _open_file(self, path: str, writes: bool, stack: contextlib.ExitStack) -> DataFile:
        file = DataFile(path)
        known = self._by_identity.get(file.identity)
        # One that has been rewritten since is another file, with pages of its own.
        if known and (known.writers or (known.size, known.modified) == (file.size, file.modified)):
            file.close()
            file = known
        self._retain_file(file, stack)
        if writes:
            file.add_writer()
            stack.callback(file.remove_writer)
            file.require_name(path)
        return file

    def _retain_file(self, file: DataFile, stack: contextlib.ExitStack) -> None:
        self._by_identity[file.identity] = file
        with self._lock:
            self._users[file] += 1
        stack.callback(self._release_file, file, closes=True)

    def _release_file(self, file: DataFile, *, closes: bool) -> None:
        if not file.writers and (writer := self._set_writers.pop(file, None)):
            writer.detach()
        self._users[file] -= 1
        if not self._users[file]:
            with self._lock:
                del self._users[file]
                self.closed.add_file(file)
            if self._by_identity.get(file.identity) is file:
                del self._by_identity[file.identity]
            self._torn.discard(file)
            if closes:
                file.close()


def plain(file: DataFile, layout: Layout) -> Source:
    return Source(layout, (file,), Segment((file,), layout.offset, layout.nbytes))


def _of_set(members: Sequence[multifile.Member]) -> Source:
    files = tuple(each.file for each in members)
    if not (files[0].writers or members[0].label.stripe_bytes):  # a writer has made them equal
        members = replicas.readable(members)
    return Source(members[0].layout, files, multifile.segment(members), is_set=True)
