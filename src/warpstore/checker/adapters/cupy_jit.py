"""Reports each launch of a user's `cupyx.jit` kernel as a gap. Such kernels run unchecked."""

# ruff: noqa: SLF001  (cupyx.jit has no public hook for launches)

import sys
from collections.abc import Callable
from typing import Any

from warpstore.checker import routing
from warpstore.checker.adapters.patcher import Patch


def patches() -> list[Patch]:
    return [Patch(sys.modules["cupyx.jit._interface"]._JitRawKernel, "__call__", _wrap_unchecked)]


def _wrap_unchecked(call: Callable[..., object]) -> Callable[..., object]:
    def launch(kernel: Any, /, *args: Any, **options: Any) -> object:
        if not str(kernel._func.__module__).startswith(("cupy.", "cupyx.")):
            routing.report_unchecked(
                kernel._func.__name__, ValueError("it is a kernel of cupyx.jit")
            )
        return call(kernel, *args, **options)

    return launch
