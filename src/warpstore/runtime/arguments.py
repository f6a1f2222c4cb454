"""A launch's arguments, checked against the kernel's parameters and packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.runtime import dlpack, observer, tensors
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.observer import Span
from warpstore.runtime.scalars import pack_scalar
from warpstore.sizes import format_count

if TYPE_CHECKING:
    from warpstore.runtime.queue import Queue

_POINTER_BYTES = 8
_NULL = bytes(_POINTER_BYTES)


class Address(int):
    """A pointer argument of one of the package's kernels. The launch's `holding` has its memory."""


class Arguments:
    """The packed arguments, and all that must outlive the launch."""

    def __init__(self, queue: Queue, caller: Caller, *, is_captured: bool = False) -> None:
        self.queue, self.caller, self.is_captured = queue, caller, is_captured
        self.packed: list[bytes] = []
        self.containers: list[tuple[Container, Parameter, int]] = []  # with their positions
        self.leases: list[Lease] = []  # of those containers
        self.buffers: list[Buffer] = []
        self.holding: list[object] = []
        # What the kernel can reach, and whether it may write it. Only an observer needs them.
        self.spans: list[tuple[Span, bool]] | None = [] if observer.installed else None

    def bind(self, name: str, parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        if len(values) != len(parameters):
            expected = format_count(len(parameters), "argument", "arguments")
            raise TypeError(f"{name} takes {expected}, not {len(values)}")
        try:
            for parameter, value in zip(parameters, values, strict=True):
                if isinstance(value, Container):
                    packed = self._pack_container(parameter, value)
                elif type(value) is bytes and parameter.element.kind is Kind.OPAQUE:
                    is_struct = parameter.shape in (ParamKind.VALUE, ParamKind.UNKNOWN)
                    packed = value if is_struct and len(value) == parameter.nbytes else None
                else:
                    packed = self._pack(parameter, value)
                if packed is None:
                    raise TypeError(f"it takes {parameter}, not {_describe(value)}")
                self.packed.append(packed)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"argument {len(self.packed) + 1} of {name}: {error}") from None

    def _pack(self, parameter: Parameter, value: Any) -> bytes | None:
        shape = parameter.shape
        if shape is ParamKind.POINTER or _may_be_pointer(parameter):
            if type(value) is Buffer:
                return self._buffer_address(parameter, value).to_bytes(_POINTER_BYTES, "little")
            if value is None:
                return _NULL
            if type(value) is Address:
                return value.to_bytes(_POINTER_BYTES, "little")
            if hasattr(value, "__dlpack__"):
                return self._tensor_address(parameter, value).to_bytes(_POINTER_BYTES, "little")
        if shape is ParamKind.VALUE or shape is ParamKind.UNKNOWN:
            return pack_scalar(value, parameter.element)
        return None

    def _pack_container(self, parameter: Parameter, container: Container) -> bytes | None:
        lease = container._lease(parameter, self)
        if lease is None or len(lease.view) != parameter.nbytes:
            return None
        self.containers.append((container, parameter, len(self.packed)))
        self.leases.append(lease)
        if must_outlive_launch(lease):
            self.holding.append(container)
        if self.spans is not None:
            # A view begins with the address by which the device side names its container.
            identity = int.from_bytes(lease.view[:_POINTER_BYTES], "little")
            self.spans.append((Span(identity, 0, repr(container)), lease.writes))
        return lease.view

    def _buffer_address(self, parameter: Parameter, buffer: Buffer) -> int:
        queue, memory = self.queue, buffer._memory
        if buffer._runtime is not queue.runtime:
            raise _elsewhere(queue)
        _check_target(parameter, Element.of(buffer._dtype), buffer._writable)
        if buffer._filled is not None and buffer._filled[0] != queue.stream:
            queue.wait_for(buffer._filled[1])
        self.buffers.append(buffer)
        self.holding.append(memory)
        if self.spans is not None:
            self._add_span(parameter, memory.address, memory.nbytes)
        return memory.address

    def _tensor_address(self, parameter: Parameter, tensor: Any) -> int:
        queue, backend = self.queue, self.queue.runtime.backend
        if (dtype := tensors.plain_dtype(tensor, queue.gpu_ordinal, queue.stream)) is not None:
            _check_target(parameter, Element.of(dtype), True)
            address, nbytes = tensor.data_ptr(), tensor.nbytes
            self.holding.append(tensor)
        else:
            if dlpack.device_of(tensor) != backend.dlpack_device:
                raise _elsewhere(queue)
            borrowed = dlpack.borrow(tensor, queue.stream)
            if not borrowed.contiguous:
                raise ValueError("it is strided, and a kernel needs contiguous memory; pass a copy")
            _check_target(parameter, borrowed.element, borrowed.writable)
            address, nbytes = borrowed.address, borrowed.nbytes
            self.holding.append(queue.adopt(address, nbytes, borrowed, writable=borrowed.writable))
        if self.spans is not None:
            self._add_span(parameter, address, nbytes)
        return int(address)

    def _add_span(self, parameter: Parameter, address: int, nbytes: int) -> None:
        assert self.spans is not None
        writes = parameter.writes or parameter.shape is ParamKind.UNKNOWN
        self.spans.append((Span(address, nbytes, f"argument {len(self.packed) + 1}"), writes))


def must_outlive_launch(lease: Lease) -> bool:
    """Say whether a launch keeps the user's handle alive. A writer's flushes when it is dropped."""
    for resource in lease.resources:  # noqa: SIM110  (a generator costs more than the test)
        if resource.writes:
            return False
    return True


def _may_be_pointer(parameter: Parameter) -> bool:
    is_word = parameter.shape is ParamKind.UNKNOWN and parameter.nbytes == _POINTER_BYTES
    return is_word and parameter.element.kind is not Kind.OPAQUE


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
