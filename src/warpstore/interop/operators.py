"""The custom operators `warpstore::gather` and `warpstore::get`, which compiled graphs call.

An operator finds its container by a handle: a number in a host tensor. The handle is an input of
the graph, so one graph serves all containers with the same rows, and keeps none of them alive.

- Each has an ordered effect, so no pass merges, drops, reorders or recomputes it. Writes are graph
  breaks, so no read can move across one. The `pure` overloads are for where effects cannot go.
- Each is tagged as unsafe for Inductor's CUDA graphs, whose replays would ignore the handle.
"""

import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._inductor import utils as inductor_utils
from torch._library.effects import EffectType

from warpstore.runtime import dlpack
from warpstore.runtime.views import device_of

# The letters of a gather's `pattern`, one for each part of the key.
TENSOR, INTEGER, SLICE, NEW_AXIS = "t", "i", "s", "n"

# A handle that was saved in an exported graph must not find a container of another process.
_handles = itertools.count(secrets.randbits(62))
_containers = weakref.WeakValueDictionary[int, Any]()


class Operand:
    """All that traced code reads of a container. Dynamo guards only what it reads."""

    def __init__(self, container: Any) -> None:
        _containers[number := next(_handles)] = container
        # With one axis, since Inductor may move a host scalar to the GPU.
        with torch.inference_mode(False):
            self.handle = torch.from_numpy(np.array([number], np.int64))
        self.shape, self.dtype = container.shape, container.dtype
        self.row_shape, self.ndim = container.shape[1:], len(container.shape)
        self.itemsize = container.dtype.itemsize
        self.device = torch.device(device_of(container).name)
        self.tensor_dtype = _tensor_dtype(container.dtype)


def attach_operand(container: Any) -> None:
    """Give a container its `_operand`, before a compiled graph's guards can look for it."""
    if not hasattr(container, "_operand"):
        container._operand = Operand(container)  # noqa: SLF001


def _tensor_dtype(dtype: np.dtype[Any]) -> Any:
    """Return PyTorch's dtype, or None if a tensor cannot hold such elements."""
    try:
        dlpack.type_code(dtype)
    except BufferError:
        return None
    return getattr(torch, dtype.name, None)


def _container(handle: Any) -> Any:
    if (container := _containers.get(handle.item())) is None:
        raise ValueError("the Array or Store of this compiled graph no longer exists")
    return container


def _for_launch(indices: Any) -> Any:
    """Return contiguous indices that a launch may keep alive until it has ended.

    Inductor's CUDA graphs require that their own tensors die at the same point in every run.
    """
    if indices.is_cuda:
        return indices.clone(memory_format=torch.contiguous_format)
    return indices.contiguous()


def _gather(
    indices: Sequence[Any],
    handle: Any,
    pattern: str,
    numbers: Sequence[int],
    shape: Sequence[int],
    dtype: Any,
    device: Any,
) -> Any:
    key = tuple(_decode_key(pattern, iter(indices), iter(numbers)))
    rows = torch.empty(shape, dtype=dtype, device=device)
    _container(handle).take(key if len(key) > 1 else key[0], out=rows)
    return rows


def _decode_key(pattern: str, tensors: Iterator[Any], numbers: Iterator[int]) -> Iterator[Any]:
    for kind in pattern:
        if kind == TENSOR:
            yield _for_launch(next(tensors))
        elif kind == INTEGER:
            yield next(numbers)
        elif kind == SLICE:
            start, count, step = itertools.islice(numbers, 3)
            stop = start + count * step
            yield slice(start, stop if stop >= 0 else None, step) if count else slice(0)
        else:
            yield None


def _fake_gather(
    indices: Any, handle: Any, pattern: str, numbers: Any, shape: Any, dtype: Any, device: Any
) -> Any:
    return torch.empty(shape, dtype=dtype, device=device)


def _get(keys: Any, handle: Any, shape: Sequence[int], dtype: Any, device: Any) -> tuple[Any, Any]:
    rows = torch.empty(shape, dtype=dtype, device=device)
    _, found = _container(handle).get(_for_launch(keys), out=rows)
    return rows, torch.from_dlpack(found)


def _fake_get(keys: Any, handle: Any, shape: Any, dtype: Any, device: Any) -> tuple[Any, Any]:
    found = torch.empty(keys.shape, dtype=torch.bool, device=device)
    return torch.empty(shape, dtype=dtype, device=device), found


_library = torch.library.Library("warpstore", "DEF")


def _define(name: str, schema: str, real: Any, fake: Any) -> Any:
    for overload in (name, f"{name}.pure"):
        _library.define(overload + schema, tags=(torch.Tag.cudagraph_unsafe,))
        _library.impl(overload, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"warpstore::{overload}", fake, lib=_library)
    _library._register_effectful_op(f"warpstore::{name}", EffectType.ORDERED)  # noqa: SLF001
    return getattr(torch.ops.warpstore, name)


def _expose_tags_to_inductor() -> None:
    """Make Inductor see our operators' tag, which it misses inside a `with_effects` node."""
    is_unsafe = inductor_utils.is_cudagraph_unsafe_fx_node

    def is_unsafe_or_ours(node: Any) -> bool:
        has_effect = node.target is torch.ops.higher_order.with_effects
        return (has_effect and node.args[1] in (gather.default, get.default)) or is_unsafe(node)

    inductor_utils.is_cudagraph_unsafe_fx_node = is_unsafe_or_ours


# The indices come first, because Inductor takes an operator's device from its first tensor.
_RESULT = "SymInt[] shape, ScalarType dtype, Device device"
gather = _define(
    "gather",
    f"(Tensor[] indices, Tensor handle, str pattern, SymInt[] numbers, {_RESULT}) -> Tensor",
    _gather,
    _fake_gather,
)
get = _define(
    "get", f"(Tensor keys, Tensor handle, {_RESULT}) -> (Tensor, Tensor)", _get, _fake_get
)
_expose_tags_to_inductor()
