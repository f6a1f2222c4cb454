"""Triton's interpreter runs a kernel in Python, with no PTX to check. Each launch is a gap."""

import sys
from collections.abc import Callable
from typing import Any

from warpstore.checker import routing
from warpstore.checker.adapters.patcher import Patch


def patches() -> list[Patch]:
    return [Patch(sys.modules["triton.runtime.interpreter"].GridExecutor, "__call__", _noting)]


def _noting(call: Callable[..., object]) -> Callable[..., object]:
    def launch(executor: Any, /, *args: Any, **options: Any) -> object:
        routing.miss(executor.fn.__name__, ValueError("it ran in Triton's interpreter"))
        return call(executor, *args, **options)

    return launch
