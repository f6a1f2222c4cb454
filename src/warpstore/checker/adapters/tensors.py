"""The memory of PyTorch's CPU tensors: a tensor's extent, and those that pointer tables lead to."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warpstore.backends.cpu.memory import Bytes


def extent(tensor: Any) -> range:
    """Return the addresses from a tensor's first element to the end of its last.

    They stop where its storage does, which may have been shrunk or freed.
    """
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    if not tensor.numel() or not storage.data_ptr():
        return range(start, start)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    stop = start + (last + 1) * tensor.element_size()
    return range(start, max(start, min(stop, storage.data_ptr() + storage.nbytes())))


@contextlib.contextmanager
def aligned_as_on_a_gpu(tensor: Any, alignment: int) -> Iterator[tuple[range, object]]:
    """Yield a tensor's extent and its owner, or those of an aligned copy that is written back.

    PyTorch aligns a storage to 512 bytes on a GPU, and to only 64 on the CPU. A view that would be
    misaligned on a GPU stays so.
    """
    start, nbytes = tensor.data_ptr(), len(extent(tensor))
    if not start % alignment or (start - tensor.untyped_storage().data_ptr()) % alignment:
        yield extent(tensor), tensor
        return
    copy = Bytes(nbytes, alignment)
    ctypes.memmove(copy.address, start, nbytes)
    try:
        yield range(copy.address, copy.address + nbytes), copy
    finally:
        ctypes.memmove(start, copy.address, nbytes)


def pointed_to(sources: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the live tensors that addresses lead to, each with a name that says how.

    A source is an address, or a tensor, whose elements are addresses if they are 64-bit integers.
    The tensors that are found are followed in the same way.
    """
    tables = [(name, each) for name, each in sources.items() if _may_hold_addresses(each)]
    if not tables:
        return []
    live = list(_live_tensors())
    bounds = np.array([(span.start, span.stop) for _, span in live], np.uint64).reshape(-1, 2)
    unreached, found = np.ones(len(live), np.bool_), []
    while tables:
        name, table = tables.pop(0)
        addresses, positions = np.unique(_addresses(table), return_index=True)
        first, end = np.searchsorted(addresses, bounds.T)
        for index in np.flatnonzero(unreached & (first < end)).tolist():
            place = name if isinstance(table, int) else f"{name}[{positions[first[index]]}]"
            tensor, unreached[index] = live[index][0], False
            found.append((f"*{place}", tensor))
            if _may_hold_addresses(tensor):
                tables.append((f"(*{place})", tensor))
    return found


def _may_hold_addresses(source: Any) -> bool:
    return isinstance(source, int) or str(source.dtype) in ("torch.int64", "torch.uint64")


def _addresses(source: Any) -> np.ndarray[Any, Any]:
    values = np.array(source % 2**64, np.uint64) if isinstance(source, int) else source.numpy()
    return values.astype(np.uint64).ravel()


def _live_tensors() -> Iterator[tuple[Any, range]]:
    if not (torch := sys.modules.get("torch")):
        return
    objects = gc.get_objects()
    # Not `isinstance`, which runs the code of proxy objects.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.Tensor)}
    for each in objects:
        if type(each) in kinds and (addresses := _extent_on_cpu(each)):
            yield each, addresses


def _extent_on_cpu(tensor: Any) -> range | None:
    """Return any tensor's extent, or None if it is sparse, lazy, fake or on another device."""
    try:
        return extent(tensor) if tensor.untyped_storage().device.type == "cpu" else None
    except Exception:  # each subclass refuses in its own way
        return None
