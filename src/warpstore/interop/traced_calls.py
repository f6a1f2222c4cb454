"""What Dynamo traces in place of gathers, `Store.get` and `torch.from_dlpack`.

A replacement calls a custom operator if the arguments are valid and suit it. Otherwise it returns
None, and the real call breaks the graph and gives its usual result or error.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch.compiler import is_dynamo_compiling

from warpstore.interop import operators
from warpstore.interop.operators import INTEGER, NEW_AXIS, SLICE, TENSOR, Operand
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import device
from warpstore.runtime.queue import queue_for

_SCOPES_WITH_EFFECTS = ("autograd", "invoke_subgraph")
_BOOL = np.dtype(bool)
_INDEX_DTYPES = tuple(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


class TracedBuffer(Buffer):
    """An operator's result, which is a tensor for as long as it stays inside the graph.

    If it is returned or crosses a graph break, Dynamo rebuilds it with only these two fields. It
    becomes a plain Buffer over the tensor when one of a Buffer's fields is first read.
    """

    def __init__(self, tensor: Any, dtype: Any) -> None:
        self.traced_tensor, self.traced_dtype = tensor, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.traced_tensor.shape)

    @property
    def dtype(self) -> Any:
        return self.traced_dtype

    def __len__(self) -> int:
        return len(self.traced_tensor) if self.traced_tensor.dim() else super().__len__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getattr__(self, name: str) -> Any:
        fields = vars(self)
        if name.startswith("__") or (tensor := fields.get("traced_tensor")) is None:
            raise AttributeError(f"'Buffer' object has no attribute {name!r}")
        queue = queue_for(device(str(tensor.device)))
        for field, value in vars(queue.publish(queue.asarray(tensor.detach()))).items():
            fields.setdefault(field, value)
        self.__class__ = Buffer  # type: ignore[assignment]
        return getattr(self, name)


def install_replacements(cls: type) -> Iterator[Callable[..., Any]]:
    """Wrap the members of Array or Store that have replacements, and yield the wrappers."""
    for name, replacement in _REPLACEMENTS[cls.__name__].items():
        if isinstance(member := getattr(cls, name), property):
            setattr(cls, name, member.getter(wrapper := _wrap_getter(member.fget, replacement)))
        elif name == "__getitem__":
            setattr(cls, name, wrapper := _wrap_getitem(member, replacement))
        else:
            setattr(cls, name, wrapper := _wrap_method(member, replacement))
        yield wrapper


# There are three, because passing on *args and **kwargs would double the cost to an eager call.


def _wrap_getter(real: Any, replacement: Any) -> Callable[..., Any]:
    def wrapper(self: Any) -> Any:
        return replacement(_operand(self)) if is_dynamo_compiling() else real(self)

    return functools.wraps(real)(wrapper)


def _wrap_getitem(real: Any, replacement: Any) -> Callable[..., Any]:
    def wrapper(self: Any, key: Any) -> Any:
        if is_dynamo_compiling() and (result := replacement(_operand(self), key)) is not None:
            return result
        return real(self, key)

    return functools.wraps(real)(wrapper)


def _wrap_method(real: Any, replacement: Any) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            result = replacement(_operand(args[0]), *args[1:], **kwargs)
            if result is not None:
                return result
        return real(*args, **kwargs)

    return functools.wraps(real)(wrapper)


def _from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Any:
    if not isinstance(ext_tensor, TracedBuffer) or device is not None:
        return _real_from_dlpack(ext_tensor, device=device, copy=copy)
    tensor = ext_tensor.traced_tensor.detach()
    return tensor.clone() if copy else tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _real_from_dlpack(exporter: Any, **options: Any) -> Any:
    return torch.from_dlpack(exporter, **options)


def _take(operand: Operand, indices: Any, *, out: Any = None, stream: object = None) -> Any:
    key = _encode_key(operand, indices if isinstance(indices, tuple) else (indices,))
    if stream is not None or key is None:
        return None
    tensors, pattern, numbers, shape = key
    if not _fits(out, shape, operand):
        return None
    gather = operators.gather.default if _can_have_effects() else operators.gather.pure
    rows = gather(
        tensors, operand.handle, pattern, numbers, shape, operand.tensor_dtype, operand.device
    )
    return _result(rows, out, operand)


def _get(operand: Operand, keys: Any, *, out: Any = None, stream: object = None) -> Any:
    index = _as_tensor(keys)
    if stream is not None or not _is_index(index, operand):
        return None
    if not _fits(out, shape := (*index.shape, *operand.shape), operand):
        return None
    get = operators.get.default if _can_have_effects() else operators.get.pure
    rows, found = get(index, operand.handle, shape, operand.tensor_dtype, operand.device)
    return _result(rows, out, operand), TracedBuffer(found, _BOOL)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_have_effects() -> bool:
    """Return False inside `checkpoint`, `cond` and the like, where an effect crashes the compiler.

    They run their function again in the backward pass in eager mode too.
    """
    tracer = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if not any(each in str(tracer.source_target).lower() for each in _SCOPES_WITH_EFFECTS):
            return False
        tracer = tracer.parent
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_memory_budget() -> bool:
    """Say whether the backward pass may recompute anything, even a gather after a write."""
    return bool(functorch_config.activation_memory_budget < 1)


def _operand(container: Any) -> Operand:
    return container._operand  # type: ignore[no-any-return]  # noqa: SLF001


def _as_tensor(value: Any) -> Any:
    return value.traced_tensor if isinstance(value, TracedBuffer) else value


def _is_index(value: Any, operand: Operand) -> bool:
    """Say whether an operator can take this index, and can return the container's rows."""
    return (
        type(value) is torch.Tensor
        and value.dtype in _INDEX_DTYPES
        and (value.device.type == "cpu" or value.device == operand.device)
        and operand.tensor_dtype is not None
        and not _has_memory_budget()
    )


def _fits(out: Any, shape: tuple[int, ...], operand: Operand) -> bool:
    """Say whether an `out=` argument is absent, or is a tensor that the real call accepts."""
    return (out := _as_tensor(out)) is None or (
        type(out) is torch.Tensor
        and out.dtype == operand.tensor_dtype
        and out.device == operand.device
        and tuple(out.shape) == shape
        and out.is_contiguous()
        and not out.requires_grad
    )


def _result(rows: Any, out: Any, operand: Operand) -> TracedBuffer:
    # An operator with an effect cannot write to an argument.
    return TracedBuffer(rows if out is None else _as_tensor(out).copy_(rows), operand.dtype)


def _encode_key(operand: Operand, key: tuple[Any, ...]) -> Any:
    """Return a key's tensors, pattern and numbers, and its result's shape, or None if it cannot.

    The key starts with a tensor, so by NumPy's rules the broadcast indices' axes come first.
    """
    parts = [_as_tensor(part) for part in key]
    # Dynamo would specialize on the bounds of a slice that `is` compares.
    others = [part for part in parts if not isinstance(part, slice)]
    ellipses = len([part for part in others if part is Ellipsis])
    new_axes = len([part for part in others if part is None])
    whole_axes = operand.ndim + ellipses + new_axes - len(parts)
    if not parts or not _is_index(parts[0], operand) or ellipses > 1 or whole_axes < 0:
        return None
    tensors, pattern, numbers = [parts[0]], TENSOR, []
    lengths, index_shape, sliced = list(operand.row_shape), tuple(parts[0].shape), []
    for part in parts[1:]:
        is_slice = isinstance(part, slice)
        if is_slice or part is Ellipsis:
            for each in [part] if is_slice else [slice(None)] * whole_axes:
                if (resolved := _resolve(each, lengths.pop(0))) is None:
                    return None
                pattern += SLICE
                numbers += resolved
                sliced.append(resolved[1])
        elif part is None:
            pattern += NEW_AXIS
            sliced.append(1)
        elif _is_integer(part):
            pattern += INTEGER
            numbers.append(part)
            lengths.pop(0)
        elif _is_index(part, operand) and _can_broadcast(index_shape, part.shape):
            pattern += TENSOR
            tensors.append(part)
            index_shape = torch.broadcast_shapes(index_shape, part.shape)
            lengths.pop(0)
        else:
            return None
    return tensors, pattern, numbers, (*index_shape, *sliced, *lengths)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and -(2**63) <= value < 2**63


def _can_broadcast(one: Any, other: Any) -> bool:
    return all(a == b or a == 1 or b == 1 for a, b in zip(one[::-1], other[::-1], strict=False))


def _resolve(part: slice, length: int) -> list[int] | None:
    """Return a slice's start, count and step, or None if it is not made of plain integers.

    `slice.indices` would make Dynamo recompile for each value of a bound.
    """
    step = 1 if part.step is None else part.step
    if not all(each is None or _is_integer(each) for each in (part.start, part.stop, step)):
        return None
    if step == 0:
        return None
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return max(bound + length, lowest) if bound < 0 else min(bound, highest)

    start = clamped(part.start, lowest if step > 0 else highest)
    stop = clamped(part.stop, highest if step > 0 else lowest)
    return [start, max(-((start - stop) // step), 0), step]


def _len(operand: Operand) -> int | None:
    return operand.shape[0] if operand.ndim else None


_PROPERTIES = {"dtype": lambda operand: operand.dtype, "shape": lambda operand: operand.shape}
_REPLACEMENTS: dict[str, dict[str, Callable[..., Any]]] = {
    "Array": {
        **_PROPERTIES,
        "__getitem__": _take,
        "__len__": _len,
        "nbytes": lambda operand: math.prod(operand.shape) * operand.itemsize,
        "ndim": lambda operand: operand.ndim,
        "size": lambda operand: math.prod(operand.shape),
        "take": _take,
    },
    "Store": {**_PROPERTIES, "get": _get},
}

# If another library has replaced it first, a graph breaks at `torch.from_dlpack`.
with contextlib.suppress(ValueError):
    torch.compiler.substitute_in_graph(torch.from_dlpack, skip_signature_check=True)(_from_dlpack)
