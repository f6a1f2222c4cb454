"""The one path by which kernels are launched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from warpstore.backends.protocol import Dim3, Event, Launch, Poller, Start
from warpstore.errors import KernelError
from warpstore.runtime import doorbell, observer
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.capture import Binding, Capture
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.in_flight import Work

if TYPE_CHECKING:
    from warpstore.runtime.loaded_kernel import LoadedKernel
    from warpstore.runtime.queue import Queue

Extent = int | Sequence[int]
# Packs arguments that do not come as Python values.
Binder = Callable[[Arguments], None]

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_BLOCK_THREADS = 1024
_MOST_UNREAPED_BYTES, _LEAST_HELD_BYTES = 16 << 20, 512 << 10
_NO_LOCK = contextlib.nullcontext()


class PreparedLaunch:
    """A kernel with its queue, grid and block, checked once. Calling it launches the kernel.

    An `internal` one is the package's own bookkeeping. It raises no earlier error, and an observer
    sees it but cannot replace it.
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
        internal: bool = False,
    ) -> None:
        grid, block = _extent(grid, "grid", _LARGEST_GRID), _extent(block, "block", _LARGEST_BLOCK)
        if math.prod(block) > _MOST_BLOCK_THREADS:
            raise ValueError(f"a block has at most {_MOST_BLOCK_THREADS} threads, not {block}")
        if not 0 <= (shared := operator.index(shared)) < 2**31:
            raise ValueError(f"a block cannot have {shared} bytes of shared memory")
        queue.runtime.refuse_if_forked()
        self._queue, self._kernel, self._is_internal = queue, kernel, internal
        self._launch = Launch(grid, block, (), shared, queue.stream, cooperative, queue.seed)
        self._start = kernel.function.prepare(self._launch)
        self._name, self._slots = kernel.name, kernel.slots

    def __call__(
        self, args: Sequence[object], holding: object = None, binder: Binder | None = None
    ) -> Event:
        """Queue the kernel, and return the event that follows it.

        `holding` owns any memory whose addresses are inside the arguments.
        """
        queue = self._queue
        runtime = queue.runtime
        if self._is_internal:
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
        afterwards = None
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
                            runtime.errors.admit(record, caller)
                if capture or bound.spans is not None or runtime.backend.is_emulated:
                    afterwards = contextlib.ExitStack()
                    event = self._submit_in_full(bound, holding, capture, afterwards)
                else:
                    for lease in bound.leases:
                        for resource in lease.resources:
                            resource.begin_launch()
                    event = self._submit(bound, holding, self._start)
        except BaseException as error:
            if afterwards:
                afterwards.__exit__(type(error), error, error.__traceback__)
            raise
        if afterwards:
            afterwards.close()
        # Asking the driver what has ended costs as much as a launch, so it is not done for each.
        runtime.unreaped_bytes += bound.held_bytes + _LEAST_HELD_BYTES
        if runtime.unreaped_bytes >= _MOST_UNREAPED_BYTES or afterwards:
            runtime.reap()
        return event

    def _submit(self, bound: Arguments, holding: object, start: Start) -> Event:
        """Start the kernel and track it, even if Ctrl-C gets between the two."""
        try:
            start(bound.packed)
            return self._track(bound, holding)
        except BaseException:
            with contextlib.suppress(KernelError):
                self._track(bound, holding)
            raise

    def _track(self, bound: Arguments, holding: object) -> Event:
        queue, caller = self._queue, bound.caller
        runtime, stream = queue.runtime, queue.stream
        event = runtime.backend.record(stream)
        held = self._kernel, bound.holding, holding
        runtime.in_flight.add((stream, caller), Work(event, stream, bound.leases, held, caller))
        if bound.buffers:
            _note_use(bound, event)
        if bound.spans is not None:
            queue.observe(observer.Action.RECORD, event=event)
        return event

    def _submit_in_full(
        self,
        bound: Arguments,
        holding: object,
        capture: Capture | None,
        afterwards: contextlib.ExitStack,
    ) -> Event:
        """Launch under an observer, into a graph or on the CPU device."""
        queue, backend = self._queue, self._queue.runtime.backend
        with backend.lock if backend.is_emulated else _NO_LOCK:
            leases = [*bound.leases, *self._views_among(bound)]
            resources = dict.fromkeys(each for lease in leases for each in lease.resources)
            pollers: set[Poller] = {each for owner in resources for each in owner.begin_launch()}
            launch = dataclasses.replace(
                self._launch, parameters=bound.packed, pollers=sorted(pollers)
            )
            spans = bound.spans or []
            request = observer.Request(self._kernel, launch, [span for span, _ in spans])
            if capture:
                capture.holding += self._kernel, holding
                request = self._for_graph(request, bound, capture)
            written = [span for span, writes in spans if writes]
            queue.observe(observer.Action.LAUNCH, request.spans, written)
            is_seen = bound.spans is not None and not self._is_internal
            start = afterwards.enter_context(
                observer.intercept(request) if is_seen else observer.unchanged(request)
            )
            if capture:
                start()
                _note_use(bound, event := queue.record())
                return event
            try:
                return self._submit(bound, holding, lambda packed: start())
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

    def _for_graph(
        self, request: observer.Request, bound: Arguments, capture: Capture
    ) -> observer.Request:
        """Have the graph hold the launch's memory. Views that may change go through a block."""
        # As in PyTorch, the user keeps other libraries' tensors alive. A graph reuses their memory.
        capture.holding += (each._memory for each in bound.buffers if not each._is_borrowed)
        addresses = [0] * len(bound.packed)
        if any(lease.may_change for lease in bound.leases):
            function, offsets = self._kernel.indirect
            image = bytearray(offsets[-1] + len(bound.packed[-1]))
            for offset, packed in zip(offsets, bound.packed, strict=True):
                image[offset : offset + len(packed)] = packed
            block = self._queue.constant_bytes(bytes(image))
            addresses = [block.address + offset for offset in offsets]
            parameters = [block.address.to_bytes(8, "little")]
            launch = dataclasses.replace(request.launch, parameters=parameters)
            request = request._replace(natively=functools.partial(function.launch, launch))
        for (container, parameter, position), lease in zip(
            bound.containers, bound.leases, strict=True
        ):
            address = addresses[position] if lease.may_change else 0
            capture.bindings.append(Binding(container, parameter, lease, address))
        return request._replace(is_captured=True)


def _note_use(bound: Arguments, event: Event) -> None:
    stream, leases = bound.queue.stream, bound.leases
    records = (
        leases[0].records if len(leases) == 1 else [e for each in leases for e in each.records]
    )
    for buffer in bound.buffers:
        buffer._last_use[stream] = event
        if records:
            buffer._records = records


@contextlib.contextmanager
def _all_locks(args: Sequence[object]) -> Iterator[None]:
    locks = {each._lock for each in args if isinstance(each, Container) and each._lock}
    with contextlib.ExitStack() as stack:
        for lock in sorted(locks, key=id):
            stack.enter_context(lock)
        yield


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
