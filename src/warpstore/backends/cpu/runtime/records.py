"""Records of 64-bit words, laid out once for Python, the runtime and translated kernels."""

import ctypes
import functools
import types
import typing
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

T = TypeVar("T")
WORD = 8

_word_at = ctypes.c_int64.from_address


class Field(NamedTuple):
    offset: int
    type: Any


class Record:
    """A subclass lists its fields as annotations. A field of a record type is a pointer.

    In Python an instance is a view of the memory at `address`.
    """

    address: int
    field_names: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        cls.field_names = list(cls.__annotations__)
        for index, name in enumerate(cls.field_names):
            setattr(cls, name, _Word(name, index * WORD))

    def __init__(self, address: int) -> None:
        self.address = address

    @classmethod
    def nbytes(cls) -> int:
        return len(cls.field_names) * WORD

    @classmethod
    def array(cls, address: int) -> "Array[Self]":
        return Array(address, cls)


class Array(Generic[T]):
    """A pointer to consecutive words, or to consecutive records."""

    def __init__(self, address: int, element: type[T]) -> None:
        self.address = address
        self._element: Any = element

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Array[T]": ...
    def __getitem__(self, index: int | slice) -> Any:
        stride = WORD if self._element is int else self._element.nbytes()
        if isinstance(index, slice):
            return Array(self.address + index.start * stride, self._element)
        address = self.address + index * stride
        if self._element is int:
            return _word_at(address).value
        return self._element(address)

    if TYPE_CHECKING:
        # Only compiled code assigns to elements.
        def __setitem__(self, index: int, value: T) -> None: ...


@functools.cache
def field(record: type[Record], name: str) -> Field:
    return Field(record.field_names.index(name) * WORD, plain(typing.get_type_hints(record)[name]))


def plain(annotation: Any) -> Any:
    """Strip `| None` from a type, since None is represented as the null pointer."""
    optional = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation)[0] if optional else annotation


class _Word:
    def __init__(self, name: str, offset: int) -> None:
        self._name, self._offset = name, offset

    def __get__(self, record: Record, owner: Any) -> Any:
        word = _word_at(record.address + self._offset).value
        kind = field(owner, self._name).type
        if kind in (int, Any):
            return word
        if isinstance(kind, type):
            return kind(word) if word else None
        return Array(word, typing.get_args(kind)[0])

    def __set__(self, record: Record, value: "int | Record | Array[Any]") -> None:
        word = value if isinstance(value, int) else value.address
        _word_at(record.address + self._offset).value = word
