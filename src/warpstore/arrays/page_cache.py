"""What a cache owns, apart from the handles that users hold, so that it can outlive them."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Collection, Iterable, Sequence

from warpstore.arrays import lost_writes
from warpstore.arrays.formats import detection
from warpstore.arrays.handle import Handle, volumes_under
from warpstore.arrays.paged_file import Holds, PagedFile
from warpstore.arrays.slots import Slots
from warpstore.arrays.sources import Source, Sources
from warpstore.arrays.stats import Stats, Tally
from warpstore.arrays.volumes import Volumes
from warpstore.backends.protocol import Poller
from warpstore.errors import DeviceError, KernelError, StorageError
from warpstore.io.datafile import DataFile
from warpstore.io.watch import Change, FileWatch
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import ErrorRecord, Fault
from warpstore.runtime.resource import Resource
from warpstore.service.backoff import HOST_PATIENCE_SECONDS
from warpstore.service.service import service_for

# The error record is the whole device's, so a first failure may be another kernel's.
_FLUSHES_AT_CLOSE = 2
_QUIET_SECONDS = 500e-6  # for which the service stays awake after a launch
_ADMITTED_SECONDS = 0.01  # between reviews of how an array's files are read
_CLEAN, _DIRTY, _UNCHANGED = Holds.CLEAN_PAGES, Holds.DIRTY_PAGES, Change.NONE
_LOSS = "The array is closed, and writes since its last flush may be lost."


class PageCache(Resource):
    """Every method is called with its lock held."""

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
        # No kernel reports to it. It has the flag by which all waits on the cache give up.
        self.record = self.runtime.errors.new_record(self, "the cache")
        self.prefetch_queue = self.runtime.private_queue(device)
        self.sources = Sources()
        self.handles: set[Handle] = set()
        # Those whose Array was dropped, until it is safe to launch the kernels that close them.
        self._orphans: list[weakref.ref[Handle]] = []
        self.traffic = 0  # bytes of small rows gathered: the clock by which pages cool
        self._direct = direct
        self._writers: set[Handle] = set()
        self._volume_numbers: set[int] = set()  # those that are open, or were leaked
        self._writing_process = 0
        self._errors_seen = 0
        self._at_reset = Tally()
        slots = Slots(self.queue, slot_count, page_size)
        self._memory: tuple[Slots, Volumes] | None = slots, Volumes(self, slots)
        self._to_forget = self._memory[1].to_forget
        self._service = service_for(self.runtime)
        self._service.add_user(self)

    @property
    def slots(self) -> Slots:
        return self._check_open()[0]

    @property
    def _volumes(self) -> Volumes:
        return self._check_open()[1]

    @property
    def writes(self) -> bool:
        """A forked child has a copy of the dirty pages, which are not its own to write."""
        return bool(self._writers) and self._writing_process == os.getpid()

    @property
    def records(self) -> Sequence[ErrorRecord]:
        return [each.paged.record for each in self.handles.copy()]

    def explain(self, fault: Fault) -> Exception:
        return KernelError(f"a kernel failed on a cache with {fault.cause.name} ({fault.where})")

    @property
    def has_leaked(self) -> bool:
        """Once its arrays are closed: whether a stuck request may still use one of their files."""
        return bool(self._volume_numbers)

    def begin_call(self) -> None:
        """For a call that opens an array."""
        self.runtime.raise_errors()
        self._check_open()
        self._refuse_if_inherited()
        if not self.has_open_view:
            self._close_orphans()

    def drop(self, handle: weakref.ref[Handle]) -> None:
        """Close the handle of an Array that is gone. Any thread may call it, with no lock."""
        self._orphans.append(handle)
        if handle() in self._writers and self.writes:
            self.runtime.resources.flush_soon(self, self._close_orphans)

    def add(self, sources: Sequence[Source], shape: tuple[int, ...], *, writable: bool) -> Handle:
        segments = [source.segment for source in sources]
        volumes = self._volumes
        if writable:
            volumes.prepare_upkeep()
        with contextlib.ExitStack() as on_failure:
            if not (paged := volumes.find(segments)):
                watch = FileWatch(segments, detection.header_bytes, self._is_being_written)
                paged = PagedFile(
                    self.queue,
                    self.record,
                    self._service,
                    self.slots,
                    segments,
                    watch,
                    direct=self._direct,
                )
                on_failure.callback(paged.volume.close)
                volumes.add(paged)
                on_failure.callback(volumes.remove, paged)
            elif writable and not paged.writers:
                # They were read without the lock, and a write would put all of a stale page back.
                volumes.forget(paged)
                paged.has_lost_writes = False  # the last writer's close has said so
            handle = Handle(self, paged, sources, shape, writable=writable)
            self.queue.wait()
            on_failure.pop_all()
        for source in sources:
            self.sources.hold(source, writes=writable)
        self.handles.add(handle)
        self._volume_numbers.add(paged.volume.number)
        paged.readers += not writable
        if writable:
            self._writers.add(handle)
            self._writing_process = os.getpid()
            paged.writers += 1
            paged.volume.allow_writes(True)
        return handle

    def readmit(self, handle: Handle, writes: bool) -> bool:
        """Say whether an array's pages are as `admit` left them, and if so wake the service."""
        paged = handle.paged
        if paged.holds is not _DIRTY and (writes or paged.holds is not _CLEAN):
            return False
        if self._to_forget:
            return False
        if self._writers and (paged.overlaps or self._errors_seen != self.runtime.errors.count):
            return False
        if (now := time.monotonic()) < handle.quiet_until:
            return True
        if now > handle.admitted_until or paged.watch.look() is not _UNCHANGED:
            return False
        self._service.begin_launch()
        handle.quiet_until = min(paged.watch.next_look, now + _QUIET_SECONDS)
        return True

    def admit(self, handle: Handle, *, writes: bool) -> None:
        """Get an array's pages ready for a launch that reads it, or may write it."""
        paged = handle.paged
        if self.readmit(handle, writes):
            return
        self._refuse_if_inherited()
        self._volumes.drop_stale_pages(paged, handle.require_whole_sets)
        if writes and paged.holds is not Holds.DIRTY_PAGES:
            for file in paged.volume.files:
                file.has_been_written = True
        self._volumes.admit(paged, writes=writes)
        paged.read_modes.refresh()
        if paged.read_modes.drives:
            self._service.open_queues(paged.read_modes.drives)
        if not self.runtime.backend.is_emulated:  # which a forked child may go on using
            handle.admitted_until = time.monotonic() + _ADMITTED_SECONDS

    def flush(self, handles: Iterable[Handle] | None = None) -> None:
        """Put on the disk what any array wrote to their bytes, or else everything.

        It raises the launches' errors, and raises if any write before it is missing from the file.
        """
        self._check_open()
        self.runtime.refuse_if_forked()
        chosen = list(self._writers if handles is None else handles)
        try:
            self.runtime.raise_errors(self.records if handles is None else _records_of(chosen))
            self._write_and_sync(chosen)
        except Exception as error:
            with contextlib.suppress(KernelError):  # a GPU that has faulted answers nothing
                lost_writes.add_note(error, lost_writes.find(chosen))
            raise
        if lossy := lost_writes.find(chosen):
            raise lossy[0].lost_writes_error()
        for handle in chosen:
            handle.require_names()

    def close(self, handles: Iterable[Handle]) -> None:
        """They close whatever error is raised, but Ctrl-C or an open view leaves them open."""
        if not (closing := self.handles.intersection(handles)):
            return
        self.wait_for_views()
        failure, flushed = None, False
        try:
            self.wait_for_launches()
            self.runtime.raise_errors(_records_of(closing))
        except Exception as error:
            failure = error
        for tries_left in reversed(range(_FLUSHES_AT_CLOSE if self.writes else 0)):
            try:
                self._write_and_sync(closing & self._writers)
            except Exception as error:
                if not tries_left:
                    error.add_note(_LOSS)
                error.__cause__, failure = failure, error
            else:
                flushed = True
                break
        with contextlib.suppress(KernelError):  # as in flush
            writers = closing & self._writers if self.writes else set()
            lossy = lost_writes.find(writers)
            if failure:
                lost_writes.add_note(failure, lossy)
            elif lossy:
                failure = lossy[0].lost_writes_error()
            lost_writes.pass_on(writers, self._writers - writers)
        # check() finishes a close of the whole cache that Ctrl-C cut short.
        self._remove(closing & self.handles, flushed=flushed)
        if failure:
            try:
                raise failure
            finally:
                del failure  # or a cycle through its traceback would keep the callers' arrays open

    def discard(self, handle: Handle) -> None:
        """For one that no user has seen."""
        self._remove({handle}, flushed=False)

    def forget_pages(self, handle: Handle, ranges: Sequence[tuple[int, int]]) -> None:
        self._volumes.forget_pages(handle.paged, ranges)

    def stats(self, *, reset: bool) -> Stats:
        """Of every array, ever. A reset is of the open arrays' own counts too."""
        volumes = self._volumes
        total = volumes.closed + self.sources.closed
        total += sum((paged.tally() for paged in volumes), Tally())
        total += Tally.of_files(self.sources.files)
        stats = total.since(self._at_reset)
        if reset:
            self._at_reset = total
            for handle in self.handles:
                handle.at_reset = handle.tally()
        return stats

    def close_writers(self) -> None:
        if self.writes:
            self.close(self._writers)

    def release(self) -> None:
        """No kernel may be using the cache. Only if it `writes` does this launch one."""
        try:
            self.close_writers()
        finally:
            if not self.writes:  # else Ctrl-C came, and the dirty pages wait for another try
                self._free()

    def begin_launch(self) -> Sequence[Poller]:
        # A write that a kernel gave up on must not land after a newer one of the same page.
        if self._writers and self._errors_seen != (taken := self.runtime.errors.count):
            if not self._service.drain(self._volume_numbers, HOST_PATIENCE_SECONDS):
                raise KernelError("a request that a kernel gave up on is still stuck in the system")
            self._errors_seen = taken
        return self._service.begin_launch()

    def recover(self) -> None:
        self._service.recover()
        for paged in self._volumes:
            paged.clear_table(is_lent=self.has_open_view)
        for handle in self.handles:
            handle.leases.clear()  # their tables may have moved
        self.slots.empty(keep_dirty=any(each.holds is Holds.DIRTY_PAGES for each in self._volumes))

    def _close_orphans(self) -> None:
        orphans = self._orphans[:]
        try:
            self.close(each for orphan in orphans if (each := orphan()))
        finally:
            kept = [each for each in orphans if each() in self.handles]  # after Ctrl-C
            self._orphans[: len(orphans)] = kept

    def _write_and_sync(self, handles: Collection[Handle]) -> None:
        self._check_open()
        self._refuse_if_inherited()
        files = {file for handle in handles for file in handle.files if file.writers}
        try:
            self._volumes.write_back(volumes_under(handles))
        except StorageError:
            with contextlib.suppress(StorageError):
                self.sources.sync(files)  # one full disk must not cost the others their data
            raise
        self.sources.sync(files)

    def _is_being_written(self, file: DataFile) -> bool:
        """With no writable array in the cache, a file's writer is its owner, such as a store."""
        return file.writers > 0 and (file.has_been_written or not self._writers)

    def _check_open(self) -> tuple[Slots, Volumes]:
        if self._memory is None:
            raise ValueError("the cache is closed")
        return self._memory

    def _refuse_if_inherited(self) -> None:
        if self._writers and not self.writes:
            raise DeviceError(
                "this cache had arrays open for writing when the process was forked; "
                "make a cache in each process"
            )

    def _free(self) -> None:
        self._memory = None
        self._orphans.clear()
        try:
            self._remove(set(self.handles), flushed=False)
        finally:
            self._service.remove_user(self)

    def _remove(self, handles: set[Handle], *, flushed: bool) -> None:
        """Every step is taken, whichever fail. What a stuck request may still use is leaked."""
        settled = self._service.drain(self._volume_numbers)
        self.handles -= handles
        self._writers -= handles
        release = functools.partial(self.sources.release, flushed=flushed, settled=settled)
        with contextlib.ExitStack() as steps:
            for handle in handles:
                paged, writes = handle.paged, handle.writable
                handle.leases.clear()
                handle.plans.clear()
                for source in handle.sources:
                    steps.callback(release, source, writes=writes)
                paged.writers -= writes
                paged.readers -= not writes
                paged.volume.allow_writes(paged.writers > 0)
            for paged in {handle.paged for handle in handles}:
                if not paged.readers + paged.writers:
                    paged.watch.stop()
                    if settled:
                        self._volume_numbers.discard(paged.volume.number)
                    steps.callback(paged.volume.close if settled else paged.volume.leak)
                    steps.callback(paged.overlaps.clear)  # or their cycles would hold their tables
                    if self._memory:
                        steps.callback(self._volumes.remove, paged)
                elif not paged.writers and paged.holds is Holds.DIRTY_PAGES:
                    steps.callback(self._volumes.forget, paged)


def _records_of(handles: Iterable[Handle]) -> list[ErrorRecord]:
    return [each.paged.record for each in handles]
