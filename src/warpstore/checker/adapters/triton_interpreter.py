"""Reports each launch in Triton's interpreter as a gap: it runs in Python, and has no PTX."""

import sys
from collections.abc import Callable
from typing import Any

from warpstore.checker import routing
from warpstore.checker.adapters.patcher import Patch


def patches() -> list[Patch]:
    return [
        Patch(sys.modules["triton.runtime.interpreter"].GridExecutor, "__call__", _wrap_unchecked)
    ]


def _wrap_unchecked(call: Callable[..., object]) -> Callable[..., object]:
    def launch(executor: Any, /, *args: Any, **options: Any) -> object:
        routing.report_unchecked(executor.fn.__name__, ValueError("it ran in Triton's interpreter"))
        return call(executor, *args, **options)

    return launch
