"""Reading and writing safetensors headers. Needs no device.

The file is the header's length in 8 bytes, the header in JSON, and the tensors end to end.
"""

import collections
import heapq
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.formats.npy import DATA_ALIGNMENT, Layout
from warpstore.errors import FormatError
from warpstore.runtime.shapes import MOST_AXES, parse_dtype

MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package
SOLE_NAME = "array"  # of the tensor in a file that warpstore creates

_LENGTH_BYTES = 8
_NAMES_SHOWN = 5
# For each type: the bits in an element, and its NumPy dtype if it is a whole number of bytes.
_TYPES: dict[str, tuple[int, str | None]] = {
    "BOOL": (8, "bool"),
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
    "F4": (4, None),
}
# The format has no magic number. A brace alone would match raw integers, so text must follow it.
_OPENING = re.compile(rb'\s*\{\s*("[^\x00-\x08\x0e-\x1f]{12}|\}\s*\Z)')


class _Tensor(NamedTuple):
    begin: int  # relative to the end of the header
    end: int
    kind: str
    shape: tuple[int, ...]


class Header(NamedTuple):
    data_offset: int
    data_bytes: int
    tensors: dict[str, _Tensor]

    def layout(self, name: str) -> Layout:
        tensor = self.tensors[name]
        if tensor.kind not in _TYPES:
            raise FormatError(f"{_quote(name)} has the unknown dtype {_quote(tensor.kind)}")
        bits, dtype = _TYPES[tensor.kind]
        offset = self.data_offset + tensor.begin
        if dtype is None:
            raise FormatError(
                f"{_quote(name)} is {tensor.kind}, whose {bits}-bit elements have no address; for "
                f"its bytes, give dtype='uint8', offset={offset}, shape={tensor.end - tensor.begin}"
            )
        return Layout(offset, tensor.shape, parse_dtype(dtype))

    def list_names(self, like: str = "") -> str:
        """Return a few tensor names for an error message, those most similar to `like` first.

        It compares trigrams, since difflib would take seconds on a large model.
        """
        wanted = _trigrams(like)

        def similarity(name: str) -> float:
            found = _trigrams(name)
            return len(found & wanted) / len(found | wanted)

        shown = heapq.nlargest(_NAMES_SHOWN, self.tensors, key=similarity)
        others = len(self.tensors) - len(shown)
        listed = ", ".join(map(_quote, shown)) or "no tensors"
        return f"{listed} and {others} more" if others else listed


# Recently parsed headers, since a model is opened one tensor at a time. They are keyed by their
# text, so are never stale.
_recent: collections.deque[tuple[bytes, Header]] = collections.deque(maxlen=4)


def new_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the header for a new file with one tensor."""
    kind = next((kind for kind, (_, name) in _TYPES.items() if name == dtype.name), None)
    if kind is None:
        raise ValueError(f"a safetensors file cannot hold {dtype}; name the file .npy")
    offsets = 0, Layout(0, shape, dtype).nbytes
    text = json.dumps({SOLE_NAME: {"dtype": kind, "shape": shape, "data_offsets": offsets}})
    text += " " * (-(_LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text.encode()


def is_start(start: bytes) -> bool:
    """Return whether a file's first 64 bytes look like safetensors."""
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    return length <= MAX_HEADER_BYTES and _OPENING.match(start, _LENGTH_BYTES) is not None


def read_header(read: Callable[[int, int], bytes], size: int) -> Header:
    """Parse and check the header of a file of `size` bytes. `read(position, nbytes)` reads it."""
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(
            f"it is damaged or not safetensors: its header would have {length} bytes, "
            f"past the limit of {MAX_HEADER_BYTES}"
        )
    if _LENGTH_BYTES + length > size:
        raise FormatError("it is cut short inside its header")
    text = read(_LENGTH_BYTES, length)
    header = next((header for seen, header in _recent.copy() if seen == text), None)
    if header is None:
        tensors = {name: _tensor(name, fields) for name, fields in _parse(text).items()}
        header = Header(_LENGTH_BYTES + length, _covered_bytes(tensors), tensors)
        _recent.appendleft((text, header))
    if (needed := header.data_offset + header.data_bytes) != size:
        fault = "it is cut short" if needed > size else "it has bytes that belong to no tensor"
        raise FormatError(f"{fault}: its tensors end at byte {needed}, and the file has {size}")
    return header


def _parse(text: bytes) -> dict[str, Any]:
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise FormatError("its header is nested too deeply to read") from None
    except ValueError as error:
        raise FormatError(f"its header is not JSON in UTF-8: {error}") from None
    if not isinstance(entries, dict):
        raise FormatError("its header is not a JSON object")
    entries.pop("__metadata__", None)
    return entries


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise FormatError(f"its header has the duplicate key {_quote(key)}")
    return entries


def _tensor(name: str, fields: Any) -> _Tensor:
    if not isinstance(fields, dict) or not isinstance(kind := fields.get("dtype"), str):
        raise FormatError(f"its header gives {_quote(name)} no dtype")
    shape, offsets = fields.get("shape", ()), fields.get("data_offsets", ())
    if not _are_lengths(shape):
        raise FormatError(f"the shape of {_quote(name)} is not a list of lengths")
    if len(shape) > MOST_AXES:
        raise FormatError(f"{_quote(name)} has {len(shape)} axes, past the limit of {MOST_AXES}")
    if not _are_lengths(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise FormatError(f"the data_offsets of {_quote(name)} are not a start and an end")
    begin, end = offsets
    # An unknown, newer dtype must not prevent the file's other tensors from being opened.
    if kind in _TYPES and math.prod(shape) * _TYPES[kind][0] != 8 * (end - begin):
        raise FormatError(
            f"the data_offsets of {_quote(name)} span {end - begin} bytes, "
            f"which disagrees with its shape {shape} of {kind}"
        )
    return _Tensor(begin, end, kind, tuple(shape))


def _are_lengths(values: object) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _covered_bytes(tensors: dict[str, _Tensor]) -> int:
    """Return the tensors' total size, and check that they have no overlap and no gap."""
    covered, previous = 0, ""
    for name in sorted(tensors, key=tensors.__getitem__):
        if tensors[name].begin < covered:
            raise FormatError(f"its tensors {_quote(previous)} and {_quote(name)} overlap")
        if tensors[name].begin > covered:
            raise FormatError(f"it has bytes that belong to no tensor, before {_quote(name)}")
        covered, previous = tensors[name].end, name
    return covered


def _trigrams(name: str) -> set[str]:
    padded = f"  {name[:200].lower()} "
    return {padded[at : at + 3] for at in range(len(padded) - 2)}


def _quote(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:200] + "...")
