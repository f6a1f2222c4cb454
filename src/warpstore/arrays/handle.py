"""What one Array has of its cache."""

from collections.abc import Iterable, Sequence

import numpy as np

from warpstore.arrays import multifile
from warpstore.arrays.paged_file import PagedFile
from warpstore.arrays.sources import Source
from warpstore.arrays.stats import Tally
from warpstore.backends.protocol import DEFAULT_STREAM, Backend
from warpstore.errors import FormatError
from warpstore.io import deletion
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming
from warpstore.io.watch import rewritten


class Handle:
    def __init__(
        self,
        backend: Backend,
        paged: PagedFile,
        sources: Sequence[Source],
        shape: tuple[int, ...],
        *,
        writable: bool,
    ) -> None:
        self.paged, self.sources = paged, sources
        self.shape, self.dtype, self.writable = shape, sources[0].layout.dtype, writable
        self.files = list(dict.fromkeys(file for source in sources for file in source.files))
        self._probes = {}
        for file in self.files if writable else ():
            with naming(file.path):
                self._probes[file] = deletion.new_probe(file.descriptor)
        axes = np.array([len(shape), *shape], np.uint64)
        self._axes = backend.allocate(axes.nbytes, DEFAULT_STREAM, zeroed=False)
        backend.upload(self._axes.address, axes.ctypes.data, axes.nbytes, DEFAULT_STREAM)
        self.at_reset = self.tally()

    def view(self, *, writable: bool) -> bytes:
        return self.paged.view(writable=writable, shape_address=self._axes.address)

    def require_names(self) -> None:
        """Raise if a file that it writes has been deleted, so that no flush can be durable."""
        for file, probe in self._probes.items():
            if deletion.is_deleted(probe.ctypes.data):
                raise deletion.deleted_error(file.path)

    def require_whole_sets(self, changed: set[DataFile]) -> None:
        """Raise if a change to these files has left a set with a stale or a foreign member."""
        for source in self.sources:
            if source.is_set and (members := changed.intersection(source.files)):
                try:
                    multifile.assemble(source.files)
                except FormatError as error:
                    raise rewritten(members.pop(), str(error)) from None

    def tally(self) -> Tally:
        return self.paged.tally() + Tally.of_files(self.files)


def volumes_under(handles: Iterable[Handle]) -> set[PagedFile]:
    """Return the handles' volumes, and all others that share bytes with them."""
    return {each for handle in handles for each in (handle.paged, *handle.paged.overlaps)}
