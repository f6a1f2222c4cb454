"""CUDA graphs that have captured our launches, and what each keeps alive until it is destroyed.

The host sees no replay. So a graph holds its leases for as long as it lives, and to wait for its
replays is to wait for the whole GPU.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from warpstore.backends.protocol import Backend, Event, Stream
from warpstore.compiler.parameters import Parameter
from warpstore.runtime import container, observer
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease

if TYPE_CHECKING:
    from warpstore.runtime.queue import Queue
    from warpstore.runtime.runtime import Runtime


class CapturedEvent:
    """A point in a graph. It orders the streams of its own capture, and nothing else."""

    def __init__(self, backend: Backend, stream: Stream, capture_id: int) -> None:
        self._backend, self._event, self._id = backend, backend.record(stream), capture_id

    def done(self) -> bool:
        return True

    def hold(self, stream: Stream) -> None:
        if self._backend.is_capturing(stream) and self._backend.capture_id(stream) == self._id:
            self._event.hold(stream)


class Binding(NamedTuple):
    """A container as an argument of a captured launch."""

    container: Container
    parameter: Parameter
    lease: Lease
    address: int  # where the replays read its view, or zero if that is part of the graph


class Capture:
    """One graph."""

    def __init__(self, runtime: Runtime, stream: Stream, capture_id: int) -> None:
        self._backend, self._id = runtime.backend, capture_id
        self.caller: Caller = runtime.errors.new_caller(runtime.errors.local.caller)
        self.is_alive = runtime.backend.watch_graph(stream)
        self.bindings: list[Binding] = []
        self.holding: list[object] = []

    def record(self, stream: Stream) -> Event:
        return CapturedEvent(self._backend, stream, self._id)

    def add(self, request: observer.Request, bound: Arguments) -> observer.Request:
        """Hold a launch's memory, and return it as the graph is to have it.

        If a view may change, the kernel reads its parameters from a block that `update` can write.
        """
        # As in PyTorch, the user keeps other libraries' tensors alive. A graph reuses their memory.
        buffers = bound.outputs + bound.inputs
        self.holding += (each._memory for each in buffers if not each._is_borrowed)
        addresses = [0] * len(bound.packed)
        if any(lease.may_change for lease in bound.leases):
            function, offsets = request.kernel.indirect
            image = bytearray(offsets[-1] + len(bound.packed[-1]))
            for offset, packed in zip(offsets, bound.packed, strict=True):
                image[offset : offset + len(packed)] = packed
            block = bound.queue.constant_bytes(bytes(image))
            addresses = [block.address + offset for offset in offsets]
            parameters = [block.address.to_bytes(8, "little")]
            launch = request.launch._replace(parameters=parameters)
            request = request._replace(natively=functools.partial(function.launch, launch))
        for (owner, parameter, position), lease in zip(bound.containers, bound.leases, strict=True):
            address = addresses[position] if lease.may_change else 0
            self.bindings.append(Binding(owner, parameter, lease, address))
        container.count_launch(bound.leases)
        return request._replace(is_captured=True)

    def update(self, wanted: Callable[[Lease], bool], queue: Queue) -> None:
        """Lease some containers again, and write their views where the replays read them."""
        for position, binding in enumerate(self.bindings):
            if binding.address and wanted(binding.lease):
                arguments = Arguments(queue, self.caller, is_captured=True)
                lease = container.lease(binding.container, binding.parameter, arguments)
                for record in lease.records:
                    queue.runtime.errors.admit(record, self.caller, raises=False)
                if lease.view != binding.lease.view:
                    queue.copy_in(binding.address, lease.view)
                    queue.wait()
                self.bindings[position] = binding._replace(lease=lease)


class Captures:
    """The graphs of one device."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self.by_id: dict[int, Capture] = {}

    def of(self, stream: Stream) -> Capture:
        """Return the graph that a capturing stream records into."""
        capture_id = self._runtime.backend.capture_id(stream)
        with self._lock:
            if capture_id not in self.by_id:
                self.by_id[capture_id] = Capture(self._runtime, stream, capture_id)
            return self.by_id[capture_id]

    def using(self, wanted: Callable[[Lease], bool]) -> list[Capture]:
        """Return the live graphs that have such a lease."""
        if not self.by_id:
            return []
        return [
            capture
            for capture in list(self.by_id.values())
            if any(wanted(each.lease) for each in capture.bindings) and capture.is_alive()
        ]

    def destroyed(self) -> list[int]:
        """Return the keys of the graphs that can no longer be replayed."""
        return [key for key, capture in list(self.by_id.items()) if not capture.is_alive()]
