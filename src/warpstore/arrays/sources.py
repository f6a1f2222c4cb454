"""The files behind a cache's arrays. Each is open once, however many arrays use it."""

import contextlib
import errno
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays import multifile, multifile_writer, replicas
from warpstore.arrays.formats import suffixes
from warpstore.arrays.formats.npy import Layout
from warpstore.arrays.multifile_writer import SetWriter
from warpstore.arrays.stats import Tally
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
    """A source lasts for the block that it is given to, and for as long as it is held."""

    def __init__(self) -> None:
        self.closed = Tally()  # of the files that are no longer open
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
        """The files get their names if the block succeeds."""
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
                self._use(file, stack)
                stack.callback(file.remove_writer)
            if layout:
                members = multifile.assemble(files)
                self._set_writers[files[0]] = SetWriter(members)
            yield _of_set(members) if layout else plain(files[0], whole)

    def hold(self, source: Source, *, writes: bool) -> None:
        """For one that is open, and for writing if this `writes`."""
        for file in source.files:
            self._users[file] += 1
            file.writers += writes

    def sync(self, files: Iterable[DataFile]) -> None:
        """Put all that has been written to the files on the disk, and record that in any sets."""
        files = list(files)
        sets_written = [self._set_writers[each] for each in files if each in self._set_writers]
        if sets_written:
            multifile_writer.sync(files, sets_written)
        else:
            datafile.sync(files)

    def release(self, source: Source, *, writes: bool, flushed: bool, settled: bool) -> None:
        """Unless the service has `settled`, a file that has no other user is leaked."""
        first = source.files[0]
        if not settled and first in self._set_writers:
            self._set_writers[first].leak()
        try:
            if writes and not flushed:
                self._torn.update(source.files)
            elif writes and source.is_set and first.writers == 1 and first not in self._torn:
                self._set_writers[first].finish()
        finally:
            for file in source.files:
                # A write that is stuck in the system may yet land, so its lock stays.
                if writes and (flushed or settled):
                    file.remove_writer()
                self._let_go(file, closes=settled)

    def _open_file(self, path: str, writes: bool, stack: contextlib.ExitStack) -> DataFile:
        file = DataFile(path)
        known = self._by_identity.get(file.identity)
        # One that has been rewritten since is another file, with pages of its own.
        if known and (known.writers or (known.size, known.modified) == (file.size, file.modified)):
            file.close()
            file = known
        self._use(file, stack)
        if writes:
            file.add_writer()
            stack.callback(file.remove_writer)
            file.require_name(path)
        return file

    def _use(self, file: DataFile, stack: contextlib.ExitStack) -> None:
        self._by_identity[file.identity] = file
        self._users[file] += 1
        stack.callback(self._let_go, file, closes=True)

    def _let_go(self, file: DataFile, *, closes: bool) -> None:
        if not file.writers and (writer := self._set_writers.pop(file, None)):
            writer.detach()
        self._users[file] -= 1
        if not self._users[file]:
            del self._users[file]
            if self._by_identity.get(file.identity) is file:
                del self._by_identity[file.identity]
            self._torn.discard(file)
            self.closed.absorb(file)
            if closes:
                file.close()


def plain(file: DataFile, layout: Layout) -> Source:
    return Source(layout, (file,), Segment((file,), layout.offset, layout.nbytes))


def _of_set(members: Sequence[multifile.Member]) -> Source:
    files = tuple(each.file for each in members)
    if not (files[0].writers or members[0].label.stripe_bytes):  # a writer has made them equal
        members = replicas.readable(members)
    return Source(members[0].layout, files, multifile.segment(members), is_set=True)
