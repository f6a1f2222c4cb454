"""The types of a kernel's parameters, as far as its source or PTX reveals them."""

import enum
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warpstore.extension_types import is_extension
from warpstore.ptx.signature import Declared


class ParamKind(enum.IntEnum):
    """How a parameter is passed. The values match signature_probe.cuh and each `__ws_shape`."""

    VALUE = 0
    POINTER = 1
    ARRAY = 2
    LOG = 3
    SKIP_LIST = 4
    STORE = 5
    UNKNOWN = -1  # PTX cannot distinguish a pointer from an integer, or a view from a struct


class Kind(enum.IntEnum):
    """The kind of an element. The values match signature_probe.cuh."""

    OPAQUE = 0  # void, or a struct
    INT = 1
    UINT = 2
    FLOAT = 3
    BOOL = 4
    BFLOAT = 5
    EITHER_SIGN = 6  # plain char, and integers in PTX
    BITS = 7  # an untyped PTX parameter


_NUMPY_KINDS = {"i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT, "b": Kind.BOOL}


@dataclass(frozen=True)
class Element:
    kind: Kind
    nbytes: int
    name: str = field(default="", compare=False)  # for a numeric type that kernels see as a struct

    @classmethod
    @functools.lru_cache
    def of(cls, dtype: np.dtype[Any]) -> "Element":
        if dtype.kind == "c" or is_extension(dtype):
            name = dtype.type.__name__
            return cls(Kind.BFLOAT if name == "bfloat16" else Kind.OPAQUE, dtype.itemsize, name)
        return cls(_NUMPY_KINDS.get(dtype.kind, Kind.OPAQUE), dtype.itemsize)

    def accepts(self, stored: "Element") -> bool:
        """Return whether a kernel that expects this element type may be given `stored` elements."""
        if self.kind is Kind.EITHER_SIGN:
            return stored.nbytes == self.nbytes
        return self.kind is Kind.OPAQUE or self == stored

    def __str__(self) -> str:
        if self.kind is Kind.OPAQUE:
            return self.name or f"{self.nbytes}-byte struct"
        if self.kind is Kind.BOOL:
            return "bool"
        if self.kind in (Kind.EITHER_SIGN, Kind.BITS):
            return f"{self.nbytes * 8}-bit integer"
        return f"{self.kind.name.lower()}{self.nbytes * 8}"


@dataclass(frozen=True)
class Parameter:
    nbytes: int
    shape: ParamKind
    element: Element  # of the value itself, or of what a pointer or view refers to
    writes: bool = False  # a pointer or view whose elements are not const
    value: Element | None = None  # a map's value type; `element` is then its key type

    @classmethod
    def from_ptx(cls, declared: Declared) -> "Parameter":
        kinds = {"f": Kind.FLOAT, "b": Kind.BITS, "s": Kind.EITHER_SIGN, "u": Kind.EITHER_SIGN}
        kind = Kind.OPAQUE if declared.aggregate else kinds[declared.letter]
        shape = ParamKind.VALUE if kind is Kind.FLOAT else ParamKind.UNKNOWN
        return cls(declared.nbytes, shape, Element(kind, declared.nbytes))

    @classmethod
    def from_probe(cls, declared: Declared, *numbers: int) -> "Parameter":
        shape, writes, kind, size, value_kind, value_size = numbers
        element = Element(Kind(kind), size)
        value = Element(Kind(value_kind), value_size) if value_size else None
        return cls(declared.nbytes, ParamKind(shape), element, bool(writes), value)

    def check_elements(self, dtype: np.dtype[Any], holder: str, nbytes: int, unit: str) -> None:
        """Raise TypeError if the dtype does not match, or an element would span two units.

        `holder` and `unit` describe the container and its unit of `nbytes`, for the message.
        """
        if not self.element.accepts(Element.of(dtype)):
            raise TypeError(f"it takes {self}, but {holder} holds {dtype}")
        if self.element.nbytes and nbytes % self.element.nbytes:
            raise TypeError(f"{unit} is not a whole number of {self.element}s")

    def __str__(self) -> str:
        if self.shape is ParamKind.POINTER:
            return "a pointer" + ("" if self.element.kind is Kind.OPAQUE else f" to {self.element}")
        if self.shape is ParamKind.ARRAY:
            return f"a ws::Array of {self.element}"
        if self.shape is ParamKind.STORE:
            return f"a ws::Store of {self.element}"
        if self.shape is ParamKind.LOG:
            return "a ws::Log"
        if self.shape is ParamKind.SKIP_LIST:
            values = f"{self.value} values" if self.value else "no values"
            return f"a ws::SkipList with {self.element} keys and {values}"
        return f"one {self.element}"
