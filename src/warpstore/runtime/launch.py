"""Launching a kernel. Every launch is prepared once, and ends in PreparedLaunch._submit."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from warpstore.backends.protocol import Dim3, Event, Launch, Start, Stream
from warpstore.errors import KernelError
from warpstore.runtime import doorbell, observer
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.capture import Capture
from warpstore.runtime.container import Container, Lease, count_launch
from warpstore.runtime.in_flight import Work

if TYPE_CHECKING:
    from warpstore.runtime.loaded_kernel import LoadedKernel
    from warpstore.runtime.queue import Queue

Extent = int | Sequence[int]
# Packs arguments that do not come as Python values.
Binder = Callable[[Arguments], None]

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_LARGEST_CLUSTER = (16, 16, 16)
_MOST_BLOCK_THREADS = 1024
# Asking the driver what has ended costs as much as a launch, so it waits for much to free.
_MOST_UNREAPED_BYTES, _LEAST_HELD_BYTES = 32 << 20, 1 << 20
_new_work = tuple.__new__  # in half the time of a NamedTuple's own
_NO_LOCK = contextlib.nullcontext()


class PreparedLaunch:
    """A kernel with its queue, grid and block, checked once. Calling it launches the kernel.

    An `internal` one is the package's own bookkeeping. It raises no earlier error, and an observer
    sees it but cannot replace it. One that `continues` an earlier launch of its call leaves that
    launch's errors to the next call.
    """

    def __init__(
        self,
        queue: Queue,
        kernel: LoadedKernel,
        grid: Extent,
        block: Extent,
        *,
        shared: int = 0,
        cooperative: bool = False,
        cluster: Extent | None = None,
        internal: bool = False,
        continues: bool = False,
    ) -> None:
        grid, block, shared = checked_shape(grid, block, shared)
        if cluster is not None:
            cluster = _extent(cluster, "cluster", _LARGEST_CLUSTER)
            if any(size % step for size, step in zip(grid, cluster, strict=True)):
                raise ValueError(f"the grid {grid} is not a multiple of the cluster {cluster}")
        queue.runtime.refuse_if_forked()
        self._queue, self._kernel, self._is_internal = queue, kernel, internal
        self._continues = continues
        blank = [bytes(each.nbytes) for each in kernel.slots]
        self._launch = Launch(
            grid, block, blank, shared, queue.stream, cooperative, queue.seed, cluster=cluster
        )
        self._start = kernel.function.prepare(self._launch)
        self._name, self._slots = kernel.name, kernel.slots

    def __call__(self, args: Sequence[Any], holding: object = None) -> Event:
        """Queue the kernel, and return the event that follows it.

        `holding` owns any memory whose addresses are inside the arguments.
        """
        queue, slots = self._queue, self._slots
        if len(args) != len(slots) or not (caller := queue.steady_caller()):
            return self.launch(args, holding)
        # Arguments of the kinds that have been checked before are packed with no further ado.
        packed, containers, nbytes = [], [], 0
        outputs: list[Buffer] = []
        inputs: list[Buffer] = []
        for position, value in enumerate(args):
            slot, kind = slots[position], type(value)
            if isinstance(value, Container):
                if not value._has_renew:
                    break
                packed.append(b"")
                containers.append((value, position))
                continue
            if (
                slot.is_pointer
                and kind is not Buffer
                and (tensor := queue.share_tensor(value)) is not None
            ):
                value, kind = tensor, Buffer
            if kind is Buffer:
                filled = value._filled
                if value._dtype not in slot.dtypes or not value._writable:
                    break
                if value._runtime is not queue.runtime or (filled and filled[0] != queue.stream):
                    break
                if value._records and any(e.only_caller is not caller for e in value._records):
                    break
                packed.append(value._memory.address.to_bytes(8, "little"))
                (outputs if slot.writes else inputs).append(value)
                nbytes += value._memory.nbytes
            elif kind is int and value in slot.integers:
                packed.append(value.to_bytes(slot.nbytes, "little"))
            elif kind is bytes and slot.is_struct and len(value) == slot.nbytes:
                packed.append(value)
            elif (plain := slot.pack_plain(value)) is not None:
                packed.append(plain)
            else:
                break
        else:
            if event := self.repeat(caller, packed, containers, outputs, holding, nbytes, inputs):
                return event
        return self.launch(args, holding)

    def repeat(
        self,
        caller: Caller,
        packed: list[bytes],
        containers: Sequence[tuple[Container, int]],
        outputs: Sequence[Buffer],
        holding: object,
        nbytes: int,
        inputs: Sequence[Buffer] = (),
    ) -> Event | None:
        """Launch with packed arguments, or return None if a container's lease cannot be renewed.

        The queue has just given `caller` as steady. Each container comes with its position, where
        its view is put. `nbytes` is the memory that the launch keeps alive.
        """
        lock: Any = _NO_LOCK
        for container, _ in containers:
            if container._lock is not None and container._lock is not lock:
                if lock is not _NO_LOCK:
                    return None
                lock = container._lock
        leases, held = [], [holding, outputs, inputs]
        with lock:
            for container, position in containers:
                lease = container._renew(self._slots[position].parameter, caller)
                if lease is None or lease.records[0].only_caller is not caller:
                    return None
                packed[position] = lease.view
                leases.append(lease)
                if not lease.resources or not lease.resources[0].writes:
                    held.append(container)  # as in must_outlive_launch
            event = self._submit(self._start, packed, caller, leases, outputs, inputs, held)
        runtime = self._queue.runtime
        runtime.unreaped_bytes += _LEAST_HELD_BYTES + (0 if self._continues else nbytes)
        if runtime.unreaped_bytes >= _MOST_UNREAPED_BYTES:
            runtime.reap(blocking=False)
        return event

    def launch(
        self, args: Sequence[object], holding: object = None, binder: Binder | None = None
    ) -> Event:
        """Queue the kernel with every check. A `binder` packs the arguments in place of `args`."""
        queue = self._queue
        runtime = queue.runtime
        if self._is_internal or self._continues:
            caller = runtime.errors.local.caller
        else:
            caller = runtime.begin_call()
            doorbell.answer()
        capture = queue.capture() if queue.poll_capture() else None
        lock: Any = _NO_LOCK
        waiting: tuple[Container, ...] = ()
        for each in args:
            if isinstance(each, Container):
                if each._has_prepare:
                    each._prepare(queue)
                    waiting += (each,)
                if each._lock is not None and each._lock is not lock:
                    lock = each._lock if lock is _NO_LOCK else _all_locks(args)
        entered: list[observer.Replacement] = []
        try:
            with lock:
                for each in waiting:
                    each._prepare(queue)  # another thread may have launched since the first time
                if capture:
                    caller = capture.caller
                bound = Arguments(queue, caller, capture is not None)
                if binder:
                    binder(bound)
                else:
                    bound.bind(self._name, self._slots, args)
                for lease in bound.leases:
                    for record in lease.records:
                        if record.only_caller is not caller:
                            runtime.errors.admit(record, caller, raises=not self._continues)
                if not self._continues:
                    _inherit_errors(bound)
                if capture or bound.spans is not None or runtime.backend.is_emulated:
                    event = self._submit_in_full(bound, holding, capture, entered)
                else:
                    for lease in bound.leases:
                        for resource in lease.resources:
                            resource.begin_launch()
                    held = bound.holding, holding
                    event = self._submit(
                        self._start,
                        bound.packed,
                        caller,
                        bound.leases,
                        bound.outputs,
                        bound.inputs,
                        held,
                    )
        except BaseException as error:
            for replacement in entered:
                replacement.__exit__(type(error), error, error.__traceback__)
            raise
        for replacement in entered:
            replacement.__exit__(None, None, None)
        runtime.unreaped_bytes += bound.held_bytes + _LEAST_HELD_BYTES
        may_have_news = capture or (entered and bound.leases) or runtime.backend.is_emulated
        if may_have_news or runtime.unreaped_bytes >= _MOST_UNREAPED_BYTES:
            runtime.reap(blocking=False)
        return event

    def _submit(
        self,
        start: Start,
        packed: Sequence[bytes],
        caller: Caller,
        leases: Sequence[Lease],
        outputs: Sequence[Buffer],
        inputs: Sequence[Buffer],
        holding: object,
    ) -> Event:
        """Start the kernel and track it, even if Ctrl-C gets between the two."""
        stream, runtime, holding = self._queue.stream, self._queue.runtime, (self._kernel, holding)
        in_flight = runtime.in_flight
        try:
            if leases:
                in_flight.starting[caller] = leases
                count_launch(leases)
            event = start(packed)
            work = _new_work(Work, (event, stream, leases, holding, caller))
            in_flight.add((stream, caller), work)
            if leases:
                in_flight.starting.pop(caller, None)
        except BaseException:
            with contextlib.suppress(KernelError):
                work = Work(runtime.backend.record(stream), stream, leases, holding, caller)
                in_flight.add((stream, caller), work)
            if leases:
                in_flight.starting.pop(caller, None)
            raise
        if outputs or inputs:
            _note_use(outputs, inputs, leases, stream, event)
        return event

    def _submit_in_full(
        self,
        bound: Arguments,
        holding: object,
        capture: Capture | None,
        entered: list[observer.Replacement],
    ) -> Event:
        """Launch under an observer, into a graph or on the CPU device.

        The caller exits the observer's replacement, if one is added to `entered`.
        """
        queue, backend = self._queue, self._queue.runtime.backend
        with backend.lock if backend.is_emulated else _NO_LOCK:
            leases = bound.leases + self._views_among(bound)
            resources = {each: None for lease in leases for each in lease.resources}
            pollers = sorted({each for owner in resources for each in owner.begin_launch()})
            launch = self._launch._replace(parameters=bound.packed, pollers=pollers)
            request = bound.request(self._kernel, launch)
            if capture:
                capture.holding += self._kernel, holding
                request = capture.add(request, bound)
            unseen = bound.spans is None or self._is_internal
            queue.observe(observer.Action.LAUNCH, request.spans, bound.written, is_internal=unseen)
            replacement = None if unseen else observer.intercept(request)
            start: Callable[[], None] = functools.partial(request.start_unchanged, launch)
            if replacement:
                start = replacement.__enter__()
                entered.append(replacement)
            if capture:
                start()
                _note_use(
                    bound.outputs, bound.inputs, bound.leases, queue.stream, event := queue.record()
                )
                return event

            def start_and_record(packed: Sequence[bytes]) -> Event:
                if replacement or pollers:
                    start()
                    return queue.record_outside_graphs()
                queue.observe(observer.Action.RECORD, event=(event := self._start(packed)))
                return event

            try:
                held = bound.holding, holding
                return self._submit(
                    start_and_record,
                    bound.packed,
                    bound.caller,
                    bound.leases,
                    bound.outputs,
                    bound.inputs,
                    held,
                )
            except BaseException as error:
                if backend.is_emulated and (leases or isinstance(error, KernelError)):
                    for resource in resources:
                        resource.recover()
                    queue.runtime.errors.recover(e for lease in leases for e in lease.records)
                raise

    def _views_among(self, bound: Arguments) -> list[Lease]:
        """Return the open views whose bytes may be among the arguments, on the CPU device."""
        runtime = self._queue.runtime
        if self._is_internal or not runtime.backend.is_emulated:
            return []
        views = runtime.in_flight.open_views().items()
        return [lease for view, lease in views if view.may_be_among(bound.packed)]


def _note_use(
    outputs: Sequence[Buffer],
    inputs: Sequence[Buffer],
    leases: Sequence[Lease],
    stream: Stream,
    event: Event,
) -> None:
    for buffer in inputs:
        buffer._last_use[stream] = event
    records = leases[0].records if len(leases) == 1 else [e for its in leases for e in its.records]
    for buffer in outputs:
        buffer._last_use[stream] = event
        if records:
            buffer._records = records


def _inherit_errors(bound: Arguments) -> None:
    """Make a launch share the fate of other threads' launches that have filled its Buffers."""
    errors, caller = bound.queue.runtime.errors, bound.caller
    for buffer in bound.outputs + bound.inputs:
        if records := [each for each in buffer._records if each.only_caller is not caller]:
            if all(each.done() for each in list(buffer._last_use.values())):
                bound.queue.runtime.reap()  # which finds the errors that no kernel could
                errors.raise_errors(records)
                buffer._records = ()
            elif not bound.is_captured:
                for record in records:
                    errors.admit(record, caller)
                bound.leases.append(Lease(b"", (), records, False))


@contextlib.contextmanager
def _all_locks(args: Sequence[object]) -> Iterator[None]:
    """Hold the containers' locks. It never waits with one held, which others may need meanwhile."""
    locks = list({each._lock for each in args if isinstance(each, Container) and each._lock})
    while True:
        with contextlib.ExitStack() as stack:
            stack.enter_context(locks[0])
            for lock in locks[1:]:
                if not lock.acquire(blocking=False):
                    locks.remove(lock)
                    locks.insert(0, lock)
                    break
                stack.callback(lock.release)
            else:
                yield
                return


def checked_shape(grid: Extent, block: Extent, shared: int) -> tuple[Dim3, Dim3, int]:
    """Return a launch's grid, block and dynamic shared bytes, or raise if no device takes them."""
    grid, block = _extent(grid, "grid", _LARGEST_GRID), _extent(block, "block", _LARGEST_BLOCK)
    if math.prod(block) > _MOST_BLOCK_THREADS:
        raise ValueError(f"a block has at most {_MOST_BLOCK_THREADS} threads, not {block}")
    if not 0 <= (shared := operator.index(shared)) < 2**31:
        raise ValueError(f"a block cannot have {shared} bytes of shared memory")
    return grid, block, shared


def _extent(given: Any, what: str, largest: Dim3) -> Dim3:
    try:
        sizes = [operator.index(n) for n in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise TypeError(f"a {what} is an integer or up to three of them, not {given!r}") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a {what} has one to three dimensions, not {len(sizes)}")
    x, y, z = (*sizes, 1, 1)[:3]
    if not (1 <= x <= largest[0] and 1 <= y <= largest[1] and 1 <= z <= largest[2]):
        raise ValueError(f"a {what} must be between (1, 1, 1) and {largest}, not {(x, y, z)}")
    return x, y, z
