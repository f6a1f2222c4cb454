"""The kernels of `cupyx.jit` run as they are. Each launch of a user's is a gap."""

import sys
from collections.abc import Callable
from typing import Any

from warpstore.checker import routing
from warpstore.checker.adapters.patcher import Patch


def patches() -> list[Patch]:
    return [Patch(sys.modules["cupyx.jit._interface"]._JitRawKernel, "__call__", _noting)]  # noqa: SLF001


def _noting(call: Callable[..., object]) -> Callable[..., object]:
    def launch(kernel: Any, /, *args: Any, **options: Any) -> object:
        if not str(kernel._func.__module__).startswith(("cupy.", "cupyx.")):  # noqa: SLF001
            routing.miss(kernel._func.__name__, ValueError("it is a kernel of cupyx.jit"))  # noqa: SLF001
        return call(kernel, *args, **options)

    return launch
