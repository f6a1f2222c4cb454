"""A launch's arguments, checked against the kernel's parameters and packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.runtime import dlpack, observer, tensors
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.observer import Span
from warpstore.runtime.scalars import pack_scalar
from warpstore.sizes import format_count

if TYPE_CHECKING:
    from warpstore.backends.protocol import Launch
    from warpstore.runtime.loaded_kernel import LoadedKernel
    from warpstore.runtime.queue import Queue

_POINTER_BYTES = 8


class Address(int):
    """A pointer argument of one of the package's kernels. The launch's `holding` has its memory."""


class Slot:
    """A parameter, with the checks that its usual arguments need worked out beforehand."""

    def __init__(self, parameter: Parameter) -> None:
        self.parameter, self.nbytes = parameter, parameter.nbytes
        kind, is_untyped = parameter.element.kind, parameter.shape is ParamKind.UNKNOWN
        self.is_value = is_untyped or parameter.shape is ParamKind.VALUE
        self.is_struct = self.is_value and kind is Kind.OPAQUE
        is_word = is_untyped and parameter.nbytes == _POINTER_BYTES and kind is not Kind.OPAQUE
        self.is_pointer = is_word or parameter.shape is ParamKind.POINTER
        self.writes = parameter.writes or is_untyped
        is_integer = self.is_value and kind in (Kind.INT, Kind.UINT)
        self.integers = range(1 << 8 * parameter.nbytes - 1 if is_integer else 0)  # that surely fit
        self.dtypes: set[object] = set()  # that a pointer has been seen to take

    def pack_plain(self, value: object) -> bytes | None:
        """Pack a number, None or an Address. Return None for anything else, or if it is refused."""
        if self.is_pointer and (value is None or type(value) is Address):
            return int(value or 0).to_bytes(_POINTER_BYTES, "little")
        if not self.is_value or not isinstance(value, int | float | np.generic):
            return None
        try:
            return pack_scalar(value, self.parameter.element)
        except (TypeError, ValueError):
            return None


class Arguments:
    """The packed arguments, and all that must outlive the launch."""

    __slots__ = (
        *("queue", "caller", "is_captured", "packed", "containers", "leases"),
        *("outputs", "inputs", "holding", "held_bytes", "spans", "written"),
        *("views", "others", "is_complete"),
    )

    def __init__(self, queue: Queue, caller: Caller, is_captured: bool = False) -> None:
        self.queue, self.caller, self.is_captured = queue, caller, is_captured
        self.packed: list[bytes] = []
        self.containers: list[tuple[Container, Parameter, int]] = []  # with their positions
        self.leases: list[Lease] = []  # of those containers, and then any that are inherited
        self.outputs: list[Buffer] = []  # those that the kernel may write
        self.inputs: list[Buffer] = []
        self.holding: list[object] = []
        self.held_bytes = 0
        # What the kernel can reach, and those that it may write. Only an observer needs them.
        self.spans: list[Span] | None = [] if observer.installed else None
        self.written: list[Span] = []
        self.views: dict[int, Span] = {}  # these three are as in observer.Reach
        self.others: list[Span] = []
        self.is_complete = False

    def bind(self, name: str, slots: Sequence[Slot], values: Sequence[Any]) -> None:
        if len(values) != len(slots):
            expected = format_count(len(slots), "argument", "arguments")
            raise TypeError(f"{name} takes {expected}, not {len(values)}")
        packed: bytes | None
        try:
            for position, value in enumerate(values):
                slot, kind = slots[position], type(value)
                if kind is Buffer and slot.is_pointer:
                    packed = self._pack_buffer(slot, value)
                elif isinstance(value, Container):
                    packed = self._pack_container(slot.parameter, value, position)
                else:
                    packed = self._pack(slot, value)
                if packed is None:
                    raise TypeError(f"it takes {slot.parameter}, not {_describe(value)}")
                self.packed.append(packed)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"argument {len(self.packed) + 1} of {name}: {error}") from None

    def request(self, kernel: LoadedKernel, launch: Launch) -> observer.Request:
        reach = observer.Reach(self.views, self.others, self.is_complete)
        return observer.Request(kernel, launch, self.spans or (), None, False, False, reach)

    def _pack(self, slot: Slot, value: Any) -> bytes | None:
        if type(value) is int and value in slot.integers:
            return value.to_bytes(slot.nbytes, "little")
        if slot.is_pointer:
            if value is None or type(value) is Address:
                return slot.pack_plain(value)
            if hasattr(value, "__dlpack__"):
                address = self._tensor_address(slot, value)
                return address.to_bytes(_POINTER_BYTES, "little")
        return pack_scalar(value, slot.parameter.element) if slot.is_value else None

    def _pack_container(
        self, parameter: Parameter, container: Container, position: int
    ) -> bytes | None:
        lease = container._lease(parameter, self)
        if lease is None or len(view := lease.view) != parameter.nbytes:
            return None
        self.containers.append((container, parameter, position))
        self.leases.append(lease)
        if must_outlive_launch(lease):
            self.holding.append(container)
        if self.spans is not None:
            # A view begins with the address by which the device side names its container.
            identity = int.from_bytes(view[:_POINTER_BYTES], "little")
            self._add_span(Span(identity, 0, repr(container)), lease.writes)
        return view

    def _pack_buffer(self, slot: Slot, buffer: Buffer) -> bytes:
        queue, memory = self.queue, buffer._memory
        if buffer._runtime is not queue.runtime:
            raise _elsewhere(queue)
        if not buffer._writable or buffer._dtype not in slot.dtypes:
            _check_target(slot.parameter, Element.of(buffer._dtype), buffer._writable)
            slot.dtypes.add(buffer._dtype)
        if buffer._filled is not None and buffer._filled[0] != queue.stream:
            queue.wait_for(buffer._filled[1])
        (self.outputs if slot.writes else self.inputs).append(buffer)
        self.holding.append(memory)
        self.held_bytes += memory.nbytes
        if self.spans is not None:
            self._add_view(slot, memory.address, memory.nbytes)
        return memory.address.to_bytes(_POINTER_BYTES, "little")

    def _tensor_address(self, slot: Slot, tensor: Any) -> int:
        queue, backend, parameter = self.queue, self.queue.runtime.backend, slot.parameter
        if (dtype := tensors.plain_dtype(tensor, queue.gpu_ordinal, queue.stream)) is not None:
            _check_target(parameter, Element.of(dtype), True)
            slot.dtypes.add(dtype)
            address, nbytes = tensor.data_ptr(), tensor.nbytes
            self.holding.append(tensor)
            if self.spans is not None and tensor._base is not None:
                storage = tensor.untyped_storage()
                self.others.append(Span(storage.data_ptr(), storage.nbytes(), "a tensor's storage"))
        else:
            if dlpack.device_of(tensor) != backend.dlpack_device:
                raise _elsewhere(queue)
            borrowed = dlpack.borrow(tensor, queue.stream)
            if not borrowed.contiguous:
                raise ValueError("it is strided, and a kernel needs contiguous memory; pass a copy")
            _check_target(parameter, borrowed.element, borrowed.writable)
            address, nbytes = borrowed.address, borrowed.nbytes
            self.holding.append(queue.adopt(address, nbytes, borrowed, writable=borrowed.writable))
        self.held_bytes += nbytes
        if self.spans is not None:
            self._add_view(slot, address, nbytes)
        return int(address)

    def _add_view(self, slot: Slot, address: int, nbytes: int) -> None:
        position = len(self.packed)
        span = self.views[position] = Span(address, nbytes, f"argument {position + 1}")
        self._add_span(span, slot.writes)

    def _add_span(self, span: Span, writes: bool) -> None:
        assert self.spans is not None
        self.spans.append(span)
        if writes:
            self.written.append(span)


def must_outlive_launch(lease: Lease) -> bool:
    """Say whether a launch keeps the user's handle alive. A writer's flushes when it is dropped."""
    for resource in lease.resources:  # noqa: SIM110  (a generator costs more than the test)
        if resource.writes:
            return False
    return True


def _check_target(parameter: Parameter, stored: Element, writable: bool) -> None:
    if parameter.shape is ParamKind.POINTER and not parameter.element.accepts(stored):
        raise TypeError(f"it takes {parameter}, but the array holds {stored}")
    if parameter.writes and not writable:
        raise ValueError("the array is read-only, and the pointer is not to const")


def _elsewhere(queue: Queue) -> TypeError:
    return TypeError(f"it is not on {queue.runtime.backend.name}; copy it there with asarray")


def _describe(value: object) -> str:
    short = isinstance(value, float | bool | None)
    return repr(value) if short else f"a value of type {type(value).__name__}"
