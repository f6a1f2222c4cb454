"""An open array's state, which its cache owns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.arrays import multifile
from warpstore.arrays.paged_file import PagedFile
from warpstore.arrays.sources import Source
from warpstore.arrays.stats import Counts
from warpstore.compiler.parameters import Parameter
from warpstore.errors import FormatError
from warpstore.io import deletion
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming
from warpstore.io.watch import rewritten
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Lease

if TYPE_CHECKING:
    from warpstore.arrays.page_cache import PageCache

_MOST_LEASES = 256


class Handle:
    """One array's shape, mode and files, over a volume that it may share with others."""

    def __init__(
        self,
        cache: PageCache,
        paged: PagedFile,
        sources: Sequence[Source],
        shape: tuple[int, ...],
        *,
        writable: bool,
    ) -> None:
        self.cache, self.paged, self.sources = cache, paged, sources
        self.leases: dict[tuple[int, int], tuple[Parameter, Lease]] = {}
        # Until when a launch need not refresh the read modes, and need not poll the files.
        self.admitted_until = self.quiet_until = 0.0
        self.is_closing = False  # it takes no launch while its files are being synced
        self.plans: dict[object, Any] = {}
        self.is_pinned = False  # wholly, as its plans take it to be
        self.shape, self.dtype, self.writable = shape, sources[0].layout.dtype, writable
        self.files = list(dict.fromkeys(file for source in sources for file in source.files))
        self._probes = {}
        for file in self.files if writable else ():
            with naming(file.path):
                self._probes[file] = deletion.new_probe(file.descriptor)
        axes = np.array([len(shape), *shape], np.uint64)
        self._axes = cache.queue.allocate(axes.nbytes)
        cache.queue.copy_in(self._axes.address, axes)
        self._holding = paged, self._axes
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.at_reset = self.counts()

    def lease(self, caller: Caller, *, writes: bool) -> Lease:
        paged = self.paged
        view = paged.view(writable=writes, caller=caller.index, shape_address=self._axes.address)
        lease = Lease(view, (self.cache,), (paged.record,), writes, self._holding, paged)
        return lease._replace(note_lost_writes=paged.note_lost_writes if writes else None)

    def remember(
        self, key: tuple[int, int], parameter: Parameter, lease: Lease
    ) -> tuple[Parameter, Lease]:
        """Keep a lease for later launches, with its parameter, whose id is in the key."""
        if len(self.leases) >= _MOST_LEASES:
            self.leases.clear()
        self.leases[key] = known = parameter, lease
        return known

    def begin_closing(self) -> None:
        """Refuse new launches, and stop the graphs that write through it. The lock is held."""
        self.is_closing = True
        self.leases.clear()
        runtime = self.cache.runtime
        for graph in runtime.captures.using(lambda it: it.writes and it.holding is self._holding):
            runtime.errors.stop_for_good(graph.caller)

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

    def counts(self) -> Counts:
        return self.paged.counts() + Counts.of_files(self.files)


def volumes_under(handles: Iterable[Handle]) -> set[PagedFile]:
    """Return the handles' volumes, and all others that share bytes with them."""
    return {each for handle in handles for each in (handle.paged, *handle.paged.overlaps)}
