"""Numba's account of a failed compile, cut down to the cause and the user's line."""

import linecache
import re
import traceback
from typing import Any

from warpstore.interop.jit.elements import REFUSAL

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STAGES = re.compile(r"^(Failed in .* pipeline .*|During: Pass .*)$", re.M)


def explain(error: Exception) -> str:
    text = _STAGES.sub("", _COLOUR.sub("", str(error))).strip()
    if REFUSAL in text:
        text = text.rpartition(REFUSAL)[2].partition("\n")[0]
    place = _place(error)
    if place is None or f", line {place.line}:" in text:
        return text
    source = linecache.getline(place.filename, place.line).strip()
    return f"{text}\nat {place.filename}:{place.line}\n    {source}".rstrip()


def _place(error: Exception) -> Any:
    """Numba leaves it out of some errors, but the typing of that statement is on their stack."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = (getattr(each.f_locals.get("constraint"), "loc", None) for each in reversed(frames))
    return getattr(error, "loc", None) or next(filter(None, places), None)
