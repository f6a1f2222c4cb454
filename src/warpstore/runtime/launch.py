"""The one path by which kernels are launched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from warpstore.backends.protocol import Dim3, Event, Launch, Poller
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

    def __call__(
        self, args: Sequence[object], holding: object = None, binder: Binder | None = None
    ) -> Event:
        """Queue the kernel, and return the event that follows it.

        `holding` owns any memory whose addresses are inside the arguments.
        """
        queue, runtime = self._queue, self._queue.runtime
        if self._is_internal:
            caller = runtime.errors.local.caller
        else:
            caller = runtime.begin_call()
            doorbell.answer()
        capture = queue.capture()
        containers = [each for each in args if isinstance(each, Container)]
        lock: Any = None
        for each in containers:
            each._prepare(queue)
            if each._lock is not None and each._lock is not lock:
                lock = each._lock if lock is None else _all_locks(containers)
        afterwards = None
        try:
            with lock or _NO_LOCK:
                for each in containers:
                    each._prepare(queue)  # another thread may have launched since the first time
                if capture:
                    caller = capture.caller
                bound = Arguments(queue, caller, is_captured=capture is not None)
                if binder:
                    binder(bound)
                else:
                    bound.bind(self._kernel.name, self._kernel.compiled.parameters, args)
                for lease in bound.leases:
                    for record in lease.records:
                        if record.only_caller is not caller:
                            runtime.errors.admit(record, caller)
                bound.holding += self._kernel, holding
                if capture or bound.spans is not None or runtime.backend.is_emulated:
                    afterwards = contextlib.ExitStack()
                    event = self._submit_in_full(bound, capture, afterwards)
                else:
                    for lease in bound.leases:
                        for resource in lease.resources:
                            resource.begin_launch()
                    event = self._submit(bound, self._start, bound.packed)
        except BaseException as error:
            if afterwards:
                afterwards.__exit__(type(error), error, error.__traceback__)
            raise
        if afterwards:
            afterwards.close()
        runtime.reap(event)  # now, while the GPU is starting the kernel
        return event

    def _submit(self, bound: Arguments, start: Callable[..., None], *parameters: object) -> Event:
        """Start the kernel and track it, even if Ctrl-C gets between the two."""
        try:
            start(*parameters)
            return self._track(bound)
        except BaseException:
            with contextlib.suppress(KernelError):
                self._track(bound)
            raise

    def _track(self, bound: Arguments) -> Event:
        queue = self._queue
        stream, event = queue.stream, queue.runtime.backend.record(queue.stream)
        work = Work(event, stream, bound.leases, bound.holding, bound.caller)
        queue.runtime.in_flight.add(stream, work)
        _note_use(bound, event)
        if bound.spans is not None:
            queue.observe(observer.Action.RECORD, event=event)
        return event

    def _submit_in_full(
        self, bound: Arguments, capture: Capture | None, afterwards: contextlib.ExitStack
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
                return self._submit(bound, start)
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
        capture.holding += bound.holding[-2:]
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
    if bound.buffers:
        stream = bound.queue.stream
        records = [record for lease in bound.leases for record in lease.records]
        for buffer in bound.buffers:
            buffer._last_use[stream] = event
            if records:
                buffer._records = records


def _all_locks(containers: Sequence[Container]) -> AbstractContextManager[None]:
    @contextlib.contextmanager
    def held() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for lock in sorted({each._lock for each in containers if each._lock}, key=id):
                stack.enter_context(lock)
            yield

    return held()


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
