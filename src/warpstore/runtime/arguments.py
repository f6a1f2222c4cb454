"""A launch's arguments, checked against the kernel's parameters and packed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from warpstore.backends.protocol import Stream
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.runtime import dlpack
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.observer import Span
from warpstore.runtime.resource import Resource, must_outlive_launch
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.scalars import pack_scalar
from warpstore.sizes import format_count

_POINTER_BYTES = 8


# The containers among a launch's arguments so far, each with its parameter.
Earlier = Sequence[tuple["Container", Parameter]]


class Container(ABC):
    """A Python owner that kernels see as a small view."""

    def _prepare(self, stream: Stream) -> None:  # noqa: B027
        """Called before a launch takes the runtime's lock, to do any waiting, and again after."""

    @abstractmethod
    def _lease(
        self, parameter: Parameter, runtime: Runtime, earlier: Earlier
    ) -> tuple[bytes, *tuple[Resource, ...]] | None:
        """The view and whom it is borrowed from. None if the parameter is not such a view."""


class Arguments:
    """The packed arguments, and all that must outlive the launch."""

    def __init__(self, runtime: Runtime, stream: Stream) -> None:
        self._runtime = runtime
        self._stream = stream
        self._containers: list[tuple[Container, Parameter]] = []
        self.packed: list[bytes] = []
        self.buffers: list[Buffer] = []
        self.resources: list[Resource] = []
        self.keep_alive: list[object] = []
        self.spans: list[Span] = []

    def bind(self, name: str, parameters: Sequence[Parameter], values: Sequence[object]) -> None:
        if len(values) != len(parameters):
            expected = format_count(len(parameters), "argument", "arguments")
            raise TypeError(f"{name} takes {expected}, not {len(values)}")
        for position, (parameter, value) in enumerate(zip(parameters, values, strict=True), 1):
            try:
                packed = self._pack(parameter, value)
                if packed is None:
                    raise TypeError(f"it takes {parameter}, not {_describe(value)}")
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"argument {position} of {name}: {error}") from None
            self.packed.append(packed)

    def _pack(self, parameter: Parameter, value: object) -> bytes | None:
        if isinstance(value, Container):
            return self._pack_container(parameter, value)
        if _may_be_pointer(parameter):
            if value is None:
                return bytes(_POINTER_BYTES)
            if hasattr(value, "__dlpack__"):
                return self._address(parameter, value).to_bytes(_POINTER_BYTES, "little")
        if parameter.shape in (ParamKind.VALUE, ParamKind.UNKNOWN):
            return pack_scalar(value, parameter.element)
        return None

    def _pack_container(self, parameter: Parameter, container: Container) -> bytes | None:
        lease = container._lease(parameter, self._runtime, self._containers)
        if lease is None or len(lease[0]) != parameter.nbytes:
            return None
        view, *resources = lease
        self._containers.append((container, parameter))
        if must_outlive_launch(resources):
            self.keep_alive.append(container)
        # A view begins with the address by which the device side names its container.
        identity = int.from_bytes(view[:_POINTER_BYTES], "little")
        self.spans.append(Span(identity, 0, repr(container)))
        self.resources += (each for each in resources if each not in self.resources)
        return view

    def _address(self, parameter: Parameter, array: Any) -> int:
        backend = self._runtime.backend
        if dlpack.device_of(array) != backend.dlpack_device:
            raise TypeError(f"it is not on {backend.name}; copy it there with asarray")
        if isinstance(array, Buffer):
            _check_target(parameter, Element.of(array.dtype), array._writable)
            array._enter(self._stream)
            self.buffers.append(array)
            memory = array._memory
        else:
            borrowed = dlpack.borrow(array, self._stream)
            if not borrowed.contiguous:
                raise ValueError("it is strided, and a kernel needs contiguous memory; pass a copy")
            _check_target(parameter, borrowed.element, borrowed.writable)
            memory = backend.adopt(
                borrowed.address, borrowed.nbytes, borrowed, writable=borrowed.writable
            )
        self.keep_alive.append(memory)
        self.spans.append(Span(memory.address, memory.nbytes, f"argument {len(self.packed) + 1}"))
        return memory.address


def _may_be_pointer(parameter: Parameter) -> bool:
    if parameter.shape is ParamKind.UNKNOWN:
        return parameter.nbytes == _POINTER_BYTES and parameter.element.kind is not Kind.OPAQUE
    return parameter.shape is ParamKind.POINTER


def _check_target(parameter: Parameter, stored: Element, writable: bool) -> None:
    if parameter.shape is ParamKind.POINTER and not parameter.element.accepts(stored):
        raise TypeError(f"it takes {parameter}, but the array holds {stored}")
    if parameter.writes and not writable:
        raise ValueError("the array is read-only, and the pointer is not to const")


def _describe(value: object) -> str:
    short = isinstance(value, float | bool | None)
    return repr(value) if short else f"a value of type {type(value).__name__}"
