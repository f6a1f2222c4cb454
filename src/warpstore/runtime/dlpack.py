"""DLPack capsules, read and made."""

import ctypes
import functools
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpstore import extension_types
from warpstore.backends.protocol import DEFAULT_STREAM, Stream
from warpstore.compiler.parameters import Element, Kind
from warpstore.runtime.memory import ADDRESS_SPACE, FIRST_ADDRESS

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1  # how the exchange protocols spell the default stream

_READ_ONLY = 1
_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# The dtype for each of DLPack's type codes and widths.
_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{kind}" for code, kind in enumerate(_FLOAT8S, 7)},
}
_CODES = {name: code for (code, _), name in _NAMES.items()}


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


_LABEL = struct.Struct("<3iB")  # the fields of a _Tensor from its device to its type code
_TENSOR_OFFSET = _VersionedTensor.tensor.offset
_LABEL_OFFSET = _Tensor.device_type.offset - FIRST_ADDRESS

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
    dtype: np.dtype[Any] | None  # None where NumPy and ml_dtypes have no such type
    strides: tuple[int, ...] | None  # in elements; None for C order
    writable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.nbytes

    @property
    def contiguous(self) -> bool:
        return self.strides is None or _is_contiguous(self.shape, self.strides)

    def known_dtype(self) -> np.dtype[Any]:
        if self.dtype is None:
            raise TypeError(f"a Buffer cannot hold {self.element}, which has no NumPy dtype")
        return self.dtype


class _HostBytes:
    """What NumPy needs to view a borrowed array on the host, and keep it alive."""

    def __init__(self, borrowed: Borrowed) -> None:
        self._borrowed = borrowed
        nbytes, strides = borrowed.element.nbytes, borrowed.strides
        self.__array_interface__ = {
            "version": 3,
            "shape": borrowed.shape,
            "typestr": f"|V{nbytes}",
            "strides": strides and tuple(stride * nbytes for stride in strides),
            "data": (borrowed.address, True),
        }


def is_tensor(value: object) -> bool:
    """Say whether it is a DLPack exporter other than a NumPy array, which gets copied."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def device_of(exporter: Any) -> tuple[int, int]:
    """Return the type and ordinal. Pinned memory counts as the host's, and managed as a GPU's."""
    # PyTorch asks CUDA whether a host tensor is pinned, which fails in a forked worker.
    if getattr(exporter, "is_cpu", None) is True:
        return CPU, 0
    device_type, ordinal = exporter.__dlpack_device__()
    if device_type in (CPU, CUDA_PINNED):
        return CPU, 0
    return CUDA if device_type == CUDA_MANAGED else int(device_type), int(ordinal or 0)


def borrow(exporter: Any, stream: Stream) -> Borrowed:
    """Return the exporter's memory, ready for work queued on `stream`."""
    request: dict[str, Any] = {}
    # NumPy can view managed memory, but it takes no stream.
    if device_of(exporter)[0] == CUDA and not isinstance(exporter, np.ndarray):
        request["stream"] = LEGACY_STREAM if stream == DEFAULT_STREAM else stream
    try:
        capsule = _capsule_of(exporter, request)
    except BufferError as error:
        raise TypeError(f"the {type(exporter).__name__} cannot be shared: {error}") from None
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    name = _NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if name is None:
        dtype = None
        name = f"DLPack type {tensor.code} ({tensor.lanes} x {tensor.bits} bits)"
        element = Element(Kind.OPAQUE, tensor.bits * tensor.lanes // 8, name)
    else:
        dtype = extension_types.lookup(name)
        element = Element.of(dtype)
    return Borrowed(
        capsule,
        tensor.data + tensor.byte_offset,
        shape,
        element,
        dtype,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        not flags & _READ_ONLY,
    )


def view_on_host(exporter: Any) -> np.ndarray[Any, Any]:
    """View a host tensor in NumPy. np.from_dlpack refuses bfloat16 and the 8-bit floats."""
    borrowed = borrow(exporter, DEFAULT_STREAM)
    dtype = borrowed.known_dtype()
    if not borrowed.nbytes:  # its address may be null
        return np.empty(borrowed.shape, dtype)
    return np.asarray(_HostBytes(borrowed)).view(dtype)


def type_code(dtype: np.dtype[Any]) -> int:
    if (code := _CODES.get(dtype.name)) is None:
        raise BufferError(f"DLPack has no type for {dtype}; a Buffer's numpy() gives a copy")
    return code


def lend(array: np.ndarray[Any, Any], device: tuple[int, int], max_version: Any) -> object:
    """Return a capsule for an array whose address is on `device`. NumPy never reads through it."""
    code, plain = export_type(array.dtype)
    return capsule_for(array.view(plain), device, code, max_version)


@functools.cache
def export_type(dtype: np.dtype[Any]) -> tuple[int, np.dtype[Any]]:
    """Return DLPack's type code, and a NumPy type of the same size that NumPy can export."""
    is_extension = extension_types.is_extension(dtype)
    return type_code(dtype), np.dtype(f"<u{dtype.itemsize}" if is_extension else dtype.str)


def capsule_for(
    array: np.ndarray[Any, Any], device: tuple[int, int], code: int, max_version: Any
) -> object:
    """Have NumPy export an array, and then write the true device and type into the capsule."""
    capsule = array.__dlpack__(max_version=max_version)
    if max_version is not None and max_version[0] >= 1:
        tensor = _capsule_pointer(capsule, b"dltensor_versioned") + _TENSOR_OFFSET
    else:
        tensor = _capsule_pointer(capsule, b"dltensor")
    _LABEL.pack_into(ADDRESS_SPACE, tensor + _LABEL_OFFSET, *device, array.ndim, code)
    return capsule


def _capsule_of(exporter: Any, request: dict[str, Any]) -> object:
    if isinstance(exporter, np.ndarray) and extension_types.is_extension(exporter.dtype):
        return lend(exporter, (CPU, 0), (1, 0))
    if hasattr(exporter, "is_neg") and exporter.is_neg():  # PyTorch would export it unnegated
        raise BufferError("it is negated lazily; use tensor.resolve_neg()")
    try:
        return exporter.__dlpack__(max_version=(1, 0), **request)
    except TypeError:
        return exporter.__dlpack__(**request)


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if managed.version[0] == 1:
            return managed.tensor, managed.flags
    raise TypeError(f"not an unused DLPack 0 or 1 capsule: {name!r}")


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True
