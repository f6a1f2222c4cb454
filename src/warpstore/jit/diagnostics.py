"""Reduces Numba's message for a failed compile to the cause and the user's line."""

import linecache
import re
import traceback
from typing import Any

from numba.core.errors import NumbaError as HostNumbaError
from numba.cuda.core.errors import NumbaError, UnsupportedBytecodeError
from numba.cuda.cudadrv.error import NvvmError

from warpstore.errors import CompileError
from warpstore.jit.elements import ERROR_MARKER

DIAGNOSED = NumbaError, HostNumbaError, UnsupportedBytecodeError, NvvmError, CompileError
NO_GLOBAL_MEMORY = "a Buffer or a GPU tensor cannot be a global; pass it as an argument"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STAGES = re.compile(r"^(Failed in .* pipeline .*|During: Pass .*)$", re.M)
_STATEMENTS = "constraint", "inst"  # as Numba names them in typing, and in lowering
# The causes of errors whose messages mention only Numba's internals.
_MEANINGS = {
    "return_dynamic_user_exc": "the arguments of an exception or an assert must be constants",
    "set_try_status": "a kernel cannot catch exceptions",
    "'Buffer' object has no attribute": NO_GLOBAL_MEMORY,
    "surrogates not allowed": "Numba takes no source file whose path is not UTF-8",
    "ERROR_INVALID_IR": "NVVM refused Numba's code, as it does where a float16 stands for a bool",
}


def explain(error: Exception) -> str:
    text = _STAGES.sub("", _COLOUR.sub("", str(error))).strip()
    if ERROR_MARKER in text:
        text = text.rpartition(ERROR_MARKER)[2].partition("\n")[0]
    elif not isinstance(error, DIAGNOSED):
        meanings = (meaning for sign, meaning in _MEANINGS.items() if sign in text)
        text = next(meanings, f"{type(error).__name__}: {text}")
    place = _location(error)
    if place is None or f", line {place.line}:" in text:
        return text
    source = linecache.getline(place.filename, place.line).strip()
    return f"{text}\nat {place.filename}:{place.line}\n    {source}".rstrip()


def _location(error: Exception) -> Any:
    """Return the error's source location. If Numba left it out, search the traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    statements = (each.f_locals.get(name) for each in frames[::-1] for name in _STATEMENTS)
    places = (getattr(each, "loc", None) for each in statements)
    return getattr(error, "loc", None) or next(filter(None, places), None)
