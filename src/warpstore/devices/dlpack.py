"""DLPack capsules, read and made."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpstore.devices.backend import DEFAULT_STREAM, Stream
from warpstore.devices.parameters import Element, Kind

CPU, CUDA, CUDA_PINNED = 1, 2, 3
LEGACY_STREAM = 1  # how the exchange protocols spell the default stream

_READ_ONLY = 1
_COMPLEX = 5
_KINDS = {0: Kind.INT, 1: Kind.UINT, 2: Kind.FLOAT, 4: Kind.BFLOAT, 6: Kind.BOOL}
_NUMPY_LETTERS = {0: "i", 1: "u", 2: "f", _COMPLEX: "c", 6: "b"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Borrowed:
    """Another library's array. The capsule is left unconsumed, so dropping it frees the array."""

    capsule: object
    address: int
    shape: tuple[int, ...]
    element: Element
    dtype: np.dtype[Any] | None  # None where NumPy has no such type
    contiguous: bool
    writable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.nbytes


def is_tensor(value: object) -> bool:
    """A DLPack exporter other than a NumPy array, which is host data and gets copied."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def device_of(exporter: Any) -> tuple[int, int]:
    device_type, ordinal = exporter.__dlpack_device__()
    return (CPU, 0) if device_type in (CPU, CUDA_PINNED) else (int(device_type), int(ordinal or 0))


def borrow(exporter: Any, stream: Stream) -> Borrowed:
    """The exporter's memory, ready for work queued on `stream`."""
    request: dict[str, Any] = {}
    if device_of(exporter)[0] == CUDA:
        request["stream"] = LEGACY_STREAM if stream == DEFAULT_STREAM else stream
    try:
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0), **request)
        except TypeError:
            capsule = exporter.__dlpack__(**request)
    except BufferError as error:
        raise TypeError(f"the {type(exporter).__name__} cannot be shared: {error}") from None
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    nbytes = tensor.bits * tensor.lanes // 8
    letter = _NUMPY_LETTERS.get(tensor.code) if tensor.lanes == 1 else None
    known = letter is not None and (tensor.code, nbytes) != (_COMPLEX, 4)
    return Borrowed(
        capsule,
        tensor.data + tensor.byte_offset,
        shape,
        Element(_KINDS.get(tensor.code, Kind.OPAQUE), nbytes),
        np.dtype(f"{letter}{nbytes}") if known else None,
        not tensor.strides or _is_contiguous(shape, tensor.strides[: tensor.ndim]),
        not flags & _READ_ONLY,
    )


def lend(array: np.ndarray[Any, Any], device: tuple[int, int], max_version: Any) -> object:
    """A capsule for an array whose address is on `device`. NumPy never reads through it."""
    capsule = array.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if managed.version[0] == 1:
            return managed.tensor, managed.flags
    raise TypeError(f"not an unused DLPack 0 or 1 capsule: {name!r}")


def _is_contiguous(shape: tuple[int, ...], strides: list[int]) -> bool:
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True
