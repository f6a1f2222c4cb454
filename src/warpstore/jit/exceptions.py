"""Exceptions in a Python kernel, which Numba would let end the thread in silence."""

import zlib
from contextlib import AbstractContextManager
from typing import Any

from warpstore.errors import KernelError
from warpstore.monkeypatch import swapped
from warpstore.runtime.error_record import Fault
from warpstore.runtime.runtime import Runtime

_FIRST_CODE = 1 << 30
_descriptions: dict[int, str] = {}


class Raiser:
    """The error record of one kernel's exceptions."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self._name = name
        self.record = runtime.errors.new_record(self, f"kernel {name}")

    def explain(self, fault: Fault) -> Exception:
        what = _descriptions.get(fault.first, "an exception")
        return KernelError(f"kernel {self._name} raised {what} ({fault.where})")


def coding_exceptions() -> AbstractContextManager[None]:
    """Give exceptions codes that are unique. Numba numbers each function's from 1."""
    from numba.cuda.core.callconv import _MinimalCallHelper

    def add(helper: Any, kind: Any, arguments: Any, place: Any) -> int:
        what = "an exception"
        if kind is not None:
            what = f"{kind.__name__}({', '.join(map(repr, arguments or ()))})"
        if place is not None:
            what += f" at {place[1]}:{place[2]}"
        # By content, so that the same kernel has the same code in the next process.
        code = _FIRST_CODE | zlib.crc32(what.encode(errors="replace")) % _FIRST_CODE
        _descriptions[code] = what
        helper.exceptions[code] = kind, arguments, place
        return code

    return swapped(_MinimalCallHelper, "_add_exception", add)
