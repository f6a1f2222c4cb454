"""Keeping PyTorch's backward pass with the thread that started it. This never imports PyTorch.

On a GPU, PyTorch runs backward on a worker thread that all callers share. While a thread has a
batch open, that is switched off for it, so its hooks run on the thread itself as on the CPU, and
never queue behind another caller's hook that waits for the batch.

A worker still runs them if PyTorch was first imported inside the batch, if the program has switched
workers on again, or if reentrant passes nest deeply. Its caller is then found from the stacks.

PyTorch's thread-local Python objects would name the caller directly. But older versions cannot
remove one, and one that is left when its thread ends can abort the process.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from warpstore.errors import Error

_ENTRY_POINTS = "backward", "grad", "_engine_run_backward"


@dataclass
class _Hold:
    had_workers: bool
    count: int = 0


_holds = weakref.WeakKeyDictionary[threading.Thread, _Hold]()


def hold_backward() -> bool:
    """Run this thread's backward passes on the thread itself. Return False with no PyTorch."""
    if not (autograd := _autograd()):
        return False
    hold = _Hold(autograd.is_multithreading_enabled())
    _holds.setdefault(threading.current_thread(), hold).count += 1
    autograd.set_multithreading_enabled(False)
    return True


def release_backward(thread: threading.Thread) -> None:
    """Undo one hold. Only the thread itself can restore its setting, so that may come later."""
    hold = _holds[thread]
    hold.count -= 1
    if not hold.count and thread is threading.current_thread():
        del _holds[thread]
        _autograd().set_multithreading_enabled(hold.had_workers)


def is_worker_of(thread: threading.Thread) -> bool:
    """Return whether the caller is a worker that runs a backward pass which `thread` started."""
    if not (_is_foreign(threading.current_thread()) and (autograd := _autograd())):
        return False
    if sys.modules["torch"]._C._current_graph_task_id() < 0:  # noqa: SLF001
        return False
    frames = sys._current_frames()  # noqa: SLF001
    callers = {
        each
        for each in threading.enumerate()
        if (each is thread or not _is_foreign(each))
        and any(map(_starts_backward, stack_of(frames.get(each.ident or 0))))
    }
    if thread in callers and len(callers) > 1:
        # A worker inherits its caller's setting.
        held = {each for each in callers if each in _holds}
        callers = (callers - held if autograd.is_multithreading_enabled() else held) or callers
    if thread in callers and len(callers) > 1:
        raise Error(
            "several threads are in a backward pass, and it cannot be told whether this call is "
            "from the one that has a batch open; import torch before the batch begins"
        )
    return thread in callers


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and those that called it."""
    while frame:
        yield frame
        frame = frame.f_back


def _autograd() -> Any:
    """Return the module, unless it is absent or still being imported."""
    module = sys.modules.get("torch.autograd")
    return module if hasattr(module, "is_multithreading_enabled") else None


def _is_foreign(thread: threading.Thread) -> bool:
    """Return whether native code started the thread."""
    return isinstance(thread, threading._DummyThread)  # noqa: SLF001


def _starts_backward(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    is_autograd = module in ("torch.autograd", "torch.autograd.graph")
    return is_autograd and frame.f_code.co_name in _ENTRY_POINTS
