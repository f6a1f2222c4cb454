"""A cache's memory, files and open arrays. It outlives the Cache and Arrays that users hold.

Locks, in the order in which they are taken
- `io_lock` is held to open, flush and close arrays. It guards the set of open files and volumes,
  and is held during syncs and the reading of headers. No launch takes it.
- `lock` is held by every launch. It guards the volumes' page states. The sets of handles and of
  volumes change only under both locks.

A flush writes the dirty pages back under `lock`, and then syncs without it. A launch during the
sync makes its volume dirty again, and an eviction marks its file unsynced, for the next flush.

A view's block may open an array, so the holder of `io_lock` should not have to wait for one. New
views are kept out of a close, and out of a flush until its sync.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from warpstore.arrays.flush import close_arrays, flush_arrays
from warpstore.arrays.formats import detection
from warpstore.arrays.handle import Handle, volumes_under
from warpstore.arrays.paged_file import PagedFile, PageState
from warpstore.arrays.slots import Slots
from warpstore.arrays.sources import Source, Sources
from warpstore.arrays.stats import Counts, Stats
from warpstore.arrays.volumes import Volumes, refuse_graph_conflicts
from warpstore.backends.protocol import Poller
from warpstore.errors import DeviceError, KernelError, StorageError
from warpstore.io.datafile import DataFile
from warpstore.io.volume import Segment
from warpstore.io.watch import Change, FileWatch
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import ErrorRecord, Fault
from warpstore.runtime.resource import Resource
from warpstore.service.backoff import HOST_TIMEOUT_SECONDS
from warpstore.service.service import service_for

_QUIET_SECONDS = 500e-6  # after a launch, the service is awake and the files need no poll
_ADMITTED_SECONDS = 0.01  # between refreshes of an array's read modes
_CLEAN, _DIRTY, _UNCHANGED = PageState.CLEAN, PageState.DIRTY, Change.NONE


class PageCache(Resource):
    """The resource behind a Cache, or behind a store's rows if it has a `parent`."""

    def __init__(
        self,
        device: Device,
        slot_count: int,
        page_size: int,
        *,
        direct: bool,
        parent: Resource | None = None,
    ) -> None:
        super().__init__(device, parent)
        # A child syncs and opens nothing, and its parent calls it with the lock held.
        self.io_lock = self.lock if parent else threading.RLock()
        # No kernel reports to it. It has the flag by which all waits on the cache give up.
        self.record = self.runtime.errors.new_record(self, "the cache")
        self.prefetch_queue = self.new_queue()
        self.sources = Sources(self.lock)
        self.handles: set[Handle] = set()
        # Handles whose Array was collected, until it is safe to launch the kernels that close them.
        self._dropped: list[weakref.ref[Handle]] = []
        self.traffic = 0  # bytes of small rows gathered: the clock of bypass.cuh's epochs
        self._direct, self._has_parent = direct, parent is not None
        self.writers: set[Handle] = set()
        self._volume_numbers: set[int] = set()  # those that are open, or were leaked
        self._writing_process = 0
        self._errors_seen = 0
        self._has_unpinned_array = False  # among those admitted for the next launch
        self._keeps_views_out = False  # changed only by the holder of the I/O lock
        self._at_reset = Counts()
        slots = Slots(self.queue, slot_count, page_size)
        self._memory: tuple[Slots, Volumes] | None = slots, Volumes(self, slots)
        self._to_invalidate = self._memory[1].to_invalidate
        self._service = service_for(self.runtime)
        self._service.add_user(self)

    @property
    def slots(self) -> Slots:
        return self.check_open()[0]

    @property
    def _volumes(self) -> Volumes:
        return self.check_open()[1]

    @property
    def writes(self) -> bool:
        """Whether it has writable arrays. A forked child must not write its copy of their pages."""
        return bool(self.writers) and self._writing_process == os.getpid()

    @property
    def locks(self) -> Sequence[threading.RLock]:
        return (self.lock,) if self.io_lock is self.lock else (self.io_lock, self.lock)

    @property
    def is_awaited(self) -> bool:
        return self._keeps_views_out or super().is_awaited

    @property
    def records(self) -> Sequence[ErrorRecord]:
        return [each.paged.record for each in self.handles.copy()]

    def explain(self, fault: Fault) -> Exception:
        return KernelError(f"a kernel failed on a cache with {fault.cause.name} ({fault.where})")

    @property
    def has_leaked(self) -> bool:
        """Whether a stuck request may still use a file. Ask once all the arrays are closed."""
        return bool(self._volume_numbers)

    @contextlib.contextmanager
    def locked_for_io(self) -> Iterator[None]:
        """Hold the I/O lock for a flush or a close, with no view open and new ones kept out."""
        self.runtime.refuse_if_forked()
        while True:
            self.wait_for_views()
            with self.io_lock, self._without_new_views():
                if not self.has_open_view:
                    yield
                    return

    def begin_open(self) -> None:
        """Raise if no array can be opened, and close dropped ones. The I/O lock is held."""
        self.runtime.raise_errors()
        self.check_open()
        self._refuse_if_inherited()
        if self._dropped:
            with self._without_new_views():
                if not self.has_open_view:
                    self._close_dropped()

    def drop(self, handle: weakref.ref[Handle]) -> None:
        """Close the handle of an Array that is gone. Any thread may call it, with no lock."""
        self._dropped.append(handle)
        if handle() in self.writers and self.writes:
            self.runtime.resources.flush_soon(self, self._close_dropped)

    def add(self, sources: Sequence[Source], shape: tuple[int, ...], *, writable: bool) -> Handle:
        """Open an array over these sources. The caller holds the I/O lock."""
        segments = [source.segment for source in sources]
        volumes = self._volumes
        if writable:
            volumes.compile_kernels()
        with contextlib.ExitStack() as on_failure:
            if not (paged := (shared := volumes.find(segments))):
                paged = self._new_volume(segments)
                on_failure.callback(paged.volume.close)
            handle = Handle(self, paged, sources, shape, writable=writable)
            self.queue.wait()
            with self.lock:
                if writable:
                    paged.keep_rows(False)
                    on_failure.callback(paged.keep_rows, not paged.writers)
                if not shared:
                    volumes.add(paged)
                elif writable and not paged.writers:
                    # Its pages were read with no flock, and a write would put a stale one back.
                    volumes.invalidate(paged)
                    paged.has_lost_writes = False  # the last writer's close has reported them
                on_failure.pop_all()
                self._register(handle)
        try:
            with self.lock:
                for each in (paged, *paged.overlaps) if writable else ():
                    each.zero_copy.stop_if_unsafe()
                if paged.volume.nbytes > self.slots.data.nbytes:  # else it waits for a first use
                    paged.zero_copy.refresh()
        except BaseException:
            self.discard(handle)
            raise
        return handle

    def readmit(self, handle: Handle, writes: bool) -> bool:
        """Return whether an array's pages are as `admit` left them, and if so wake the service."""
        paged = handle.paged
        if paged.page_state is not _DIRTY and (writes or paged.page_state is not _CLEAN):
            return False
        zero_copy = paged.zero_copy
        if self._to_invalidate or zero_copy.cut_file or not zero_copy.is_intact():
            return False
        if self.writers and (paged.overlaps or self._errors_seen != self.runtime.errors.count):
            return False
        if (now := time.monotonic()) < handle.quiet_until:
            return True
        if now > handle.admitted_until or paged.watch.poll() is not _UNCHANGED:
            return False
        self._service.begin_launch(expects_requests=bool(self.writers) or not zero_copy.is_whole)
        handle.quiet_until = now + _QUIET_SECONDS
        return True

    def admit(self, handle: Handle, *, writes: bool, is_captured: bool) -> None:
        """Get an array's pages ready for a launch that reads it or may write it, under the lock."""
        paged = handle.paged
        if self.readmit(handle, writes):
            return
        self._refuse_if_inherited()
        self._volumes.admit(
            paged, handle.require_whole_sets, writes=writes, is_captured=is_captured
        )
        paged.read_modes.refresh()
        paged.zero_copy.refresh()
        if handle.is_pinned != paged.zero_copy.is_whole:
            handle.is_pinned = not handle.is_pinned
            handle.plans.clear()
        self._has_unpinned_array |= not handle.is_pinned
        if paged.read_modes.drives:
            self._service.open_queues(paged.read_modes.drives)
        if not self.runtime.backend.is_emulated:  # which a forked child may go on using
            handle.admitted_until = time.monotonic() + _ADMITTED_SECONDS

    def row_cache(self, handle: Handle, row_bytes: int) -> bytes:
        """Return a RowCache of row_cache.cuh for an array's rows, or no bytes if it has none."""
        with self.lock:
            described, is_new = self._volumes.row_cache(handle.paged, row_bytes)
            for each in self.handles if is_new else ():
                each.plans.clear()
        return described

    def refuse_graph_conflicts(self, handle: Handle) -> None:
        """Raise now what `admit` would for a captured write, before any launch that leads to it."""
        with self.lock:
            refuse_graph_conflicts(handle.paged, writes=True, is_captured=True)

    def flush(self, handles: Iterable[Handle] | None = None) -> None:
        """Write back and sync the bytes of these arrays, or of all. The I/O lock is held."""
        flush_arrays(self, handles)

    def close(self, handles: Iterable[Handle]) -> None:
        """Flush and close arrays. The I/O lock is held."""
        close_arrays(self, handles)

    def discard(self, handle: Handle) -> None:
        """Close an array that no user has seen, with no flush. The I/O lock is held."""
        self.remove({handle}, self.lock, flushed=False)

    def invalidate_pages(self, handle: Handle, ranges: Sequence[tuple[int, int]]) -> None:
        """Invalidate ranges of pages whose bytes the host will change. The lock is held."""
        self._volumes.invalidate_ranges(handle.paged, ranges)

    def stats(self, *, reset: bool) -> Stats:
        """Return the counts of all arrays, open or closed. A reset covers the open arrays' too."""
        volumes = self._volumes
        total = volumes.closed + self.sources.closed
        total += sum((paged.counts() for paged in volumes), Counts())
        total += Counts.of_files(self.sources.files)
        stats = total.since(self._at_reset, sum(paged.zero_copy.nbytes for paged in volumes))
        if reset:
            self._at_reset = total
            for handle in self.handles:
                handle.at_reset = handle.counts()
        return stats

    def close_all(self) -> None:
        """Close every array, free the memory, and raise any errors. The I/O lock is held."""
        self.wait_for_launches()
        records = self.records
        try:
            self._close_writers()
            self.runtime.raise_errors(records)
        finally:
            with self.exclusive_unless_faulted():
                self.finish_closing()

    def release(self) -> None:
        """Close everything, with no kernel running. It launches one only if it `writes`."""
        try:
            self._close_writers()
        finally:
            if not self.writes:  # else Ctrl-C came, and the dirty pages wait for another try
                self._free()

    def begin_launch(self) -> Sequence[Poller]:
        # A write that a kernel gave up on must not land after a newer one of the same page.
        if self.writers and self._errors_seen != (taken := self.runtime.errors.count):
            if not self._service.drain(self._volume_numbers, HOST_TIMEOUT_SECONDS):
                raise KernelError("a request that a kernel gave up on is still stuck in the system")
            self._errors_seen = taken
        is_served, self._has_unpinned_array = self._has_unpinned_array or bool(self.writers), False
        return self._service.begin_launch(expects_requests=is_served)

    def recover(self) -> None:
        self._service.recover()
        for paged in self._volumes:
            paged.clear_table(in_place=self.has_open_view or paged.is_in_graph)
        for handle in self.handles:
            handle.leases.clear()  # their tables may have moved
        self.slots.empty(
            keep_dirty=any(each.page_state is PageState.DIRTY for each in self._volumes)
        )

    def check_open(self) -> tuple[Slots, Volumes]:
        """Return the cache's memory, or raise if it is closed."""
        if self._memory is None:
            raise ValueError("the cache is closed")
        return self._memory

    @contextlib.contextmanager
    def exclusive_unless_faulted(self) -> Iterator[None]:
        """Hold the lock with no launch running, or just the lock if the GPU answers nothing."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.exclusive())
                self.runtime.reap()  # which verifies the last launches while their files are open
            except KernelError:
                stack.enter_context(self.lock)
            yield

    def write_and_sync(self, handles: Collection[Handle], *, admits_views: bool = False) -> None:
        """Write these arrays' dirty pages under the lock, and sync their files without it."""
        self.check_open()
        self._refuse_if_inherited()
        files = {file for handle in handles for file in handle.files if file.writers}
        try:
            with self.exclusive():
                if admits_views:  # once the lock is free
                    self._keeps_views_out = False
                self._volumes.write_back(volumes_under(handles))
        except StorageError:
            with contextlib.suppress(StorageError):
                self.sources.sync(files)  # one full disk must not cost the others their data
            raise
        self.sources.sync(files)

    def remove(
        self, handles: set[Handle], locked: AbstractContextManager[object], *, flushed: bool
    ) -> None:
        """Unregister arrays while `locked`, and then release their files, which may take a sync.

        Every step is taken, whichever fail. What a stuck request may still use is leaked.
        """
        with contextlib.ExitStack() as unlocked_steps, locked, contextlib.ExitStack() as steps:
            drained = self._service.drain(self._volume_numbers)
            if handles & self.writers:
                unlocked_steps.callback(self._stop_unsafe_pinnings)  # last, with the writers gone
            self.handles -= handles
            self.writers -= handles
            release = functools.partial(self.sources.release, flushed=flushed, drained=drained)
            for handle in handles:
                paged, writes = handle.paged, handle.writable
                handle.leases.clear()
                handle.plans.clear()
                for source in handle.sources:
                    unlocked_steps.callback(release, source, writes=writes)
                paged.writers -= writes
                paged.readers -= not writes
                paged.volume.allow_writes(paged.writers > 0)
            for paged in {handle.paged for handle in handles}:
                if not paged.readers + paged.writers:
                    paged.watch.stop()
                    if drained:
                        self._volume_numbers.discard(paged.volume.number)
                    steps.callback(self._close_volume, paged, drained=drained)
                    steps.callback(paged.overlaps.clear)  # or their cycles would hold their tables
                    if self._memory:
                        steps.callback(self._volumes.remove, paged)
                    steps.callback(paged.detach_graphs)
                    steps.callback(paged.zero_copy.stop)
                    unlocked_steps.callback(paged.zero_copy.release)
                elif not paged.writers:
                    steps.callback(paged.keep_rows, True)
                    if paged.page_state is PageState.DIRTY:
                        steps.callback(self._volumes.invalidate, paged)

    def _stop_unsafe_pinnings(self) -> None:
        with self.lock:
            for paged in {handle.paged for handle in self.handles}:
                paged.zero_copy.stop_if_unsafe()

    def _new_volume(self, segments: Sequence[Segment]) -> PagedFile:
        watch = FileWatch(segments, detection.header_bytes, self._is_being_written)
        parts = self.queue, self.record, self._service, self.slots, segments, watch
        return PagedFile(*parts, direct=self._direct, is_shared=self._has_parent)

    def _register(self, handle: Handle) -> None:
        paged = handle.paged
        for source in handle.sources:
            self.sources.hold(source, writes=handle.writable)
        self.handles.add(handle)
        self._volume_numbers.add(paged.volume.number)
        paged.readers += not handle.writable
        if handle.writable:
            self.writers.add(handle)
            self._writing_process = os.getpid()
            paged.writers += 1
            paged.volume.allow_writes(True)

    @contextlib.contextmanager
    def _without_new_views(self) -> Iterator[None]:
        """Keep new views out for a block. The I/O lock is held."""
        before = self._keeps_views_out
        try:
            with self.lock:  # with which a view opens
                self._keeps_views_out = True
            yield
        finally:
            self._keeps_views_out = before

    def _close_writers(self) -> None:
        if self.writes:
            self.close(self.writers)

    def _close_dropped(self) -> None:
        dropped = self._dropped[:]
        try:
            with self._without_new_views():
                self.close(handle for each in dropped if (handle := each()))
        finally:
            kept = [each for each in dropped if each() in self.handles]  # after Ctrl-C
            self._dropped[: len(dropped)] = kept

    def _is_being_written(self, file: DataFile) -> bool:
        """Return whether changes to a file are our own, or those of an owner such as a store."""
        return file.writers > 0 and (file.has_been_written or not self.writers)

    def _refuse_if_inherited(self) -> None:
        if self.writers and not self.writes:
            raise DeviceError(
                "this cache had arrays open for writing when the process was forked; "
                "make a cache in each process"
            )

    def _free(self) -> None:
        self._memory = None
        self._dropped.clear()
        try:
            self.remove(set(self.handles), self.lock, flushed=False)
        finally:
            self._service.remove_user(self)

    def _close_volume(self, paged: PagedFile, *, drained: bool) -> None:
        # A launch would first finish a failed invalidation, but a replay would evict those pages.
        if drained and not (self._memory and paged in self._to_invalidate and self.is_captured):
            paged.volume.close()
        else:
            paged.volume.leak()
