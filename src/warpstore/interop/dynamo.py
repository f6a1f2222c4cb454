"""Keeps Dynamo, the tracer of torch.compile, out of warpstore. runtime/tracing.py loads it.

Dynamo gets into a function in two ways. It inlines a call while it traces the caller, and it
intercepts each new frame that runs after a graph break. Both are turned off by marks on the
function and its code, so an eager call costs no more, and a method that was bound earlier is
covered too. A call is then a graph break, unless traced_calls.py has a replacement for it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import trace_rules

# The operators rely on more of PyTorch's private names, so other versions get graph breaks.
HAS_OPERATORS = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13)


def add_class(cls: type) -> None:
    """Make each method and property of a class a graph break, or trace its replacement."""
    for owner in cls.__mro__:
        if owner.__module__.startswith("warpstore."):
            _hide_members(owner)


def add_instance(container: Any) -> None:
    """Let an Array or a Store be an argument of the custom operators."""
    if HAS_OPERATORS:
        from warpstore.interop.operators import attach_operand

        attach_operand(container)


@functools.cache
def _hide_members(cls: type) -> None:
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        for name, member in list(vars(cls).items()):
            _wrap(cls, name, member)
        return
    originals = [each for member in list(vars(cls).values()) for each in _functions_of(member)]
    if HAS_OPERATORS and cls.__name__ in ("Array", "Store"):
        # It imports Buffer, which is still being defined when the first class arrives.
        from warpstore.interop.traced_calls import install_replacements

        for wrapper in install_replacements(cls):
            _skip_frames(wrapper)
    for function in originals:
        _skip_frames(function)
        vars(function)["_torchdynamo_disable"] = True  # so it is never inlined


def _skip_frames(function: Callable[..., Any]) -> None:
    """Make Dynamo ignore the frames of a function, and those of all that it calls."""
    action = eval_frame._FrameAction.SKIP  # noqa: SLF001
    strategy = eval_frame._FrameExecStrategy(action, action)  # noqa: SLF001
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def _functions_of(member: object) -> Iterator[FunctionType]:
    """Yield the functions of a method or a property."""
    if isinstance(member, property):
        yield from filter(inspect.isfunction, (member.fget, member.fset, member.fdel))
    elif isinstance(member, classmethod | staticmethod):
        yield from _functions_of(member.__func__)
    # All functions that contextlib has decorated share one code object.
    elif inspect.isfunction(member) and member.__code__.co_filename != contextlib.__file__:
        yield member


def _wrap(cls: type, name: str, member: object) -> None:
    """Disable Dynamo with a wrapper, on a PyTorch that cannot mark a function's callees."""
    if name.startswith("_") and not name.endswith("__"):
        return
    if isinstance(member, property):
        setattr(cls, name, member.getter(torch.compiler.disable(member.fget)))
    elif isinstance(member, classmethod | staticmethod):
        setattr(cls, name, type(member)(torch.compiler.disable(member.__func__)))
    elif inspect.isfunction(member):
        setattr(cls, name, torch.compiler.disable(member))


def _skip_other_packages() -> None:
    """Skip the rest of warpstore, whose functions, generators and finalizers can run there too."""
    own = Path(__file__).parent
    trace_rules.SKIP_DIRS.extend(str(each) for each in own.parent.iterdir() if each != own)
    trace_rules.add("warpstore.runtime")  # which also applies the list


_skip_other_packages()
