"""Temporary replacement of an attribute of another library's class or module."""

import contextlib
import ctypes
from collections.abc import Iterator

_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = 21 * ctypes.sizeof(ctypes.c_void_p)  # of tp_flags in a type object


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` to `value` for the duration of the block."""
    original = vars(owner)[name]
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, original)


def _assign(owner: object, name: str, value: object) -> None:
    """Set an attribute, even on an immutable C type: only that affects its existing instances."""
    if not isinstance(owner, type) or not owner.__flags__ & _IMMUTABLE_TYPE:
        return setattr(owner, name, value)
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
    if flags.value != owner.__flags__:
        raise TypeError(f"this Python does not let {owner.__name__} be changed")
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        setattr(owner, name, value)
    finally:
        flags.value |= _IMMUTABLE_TYPE
