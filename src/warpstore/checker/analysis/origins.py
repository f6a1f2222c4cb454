"""Maps instructions to source lines, and tells user code from warpstore's and from libraries'."""

import contextlib
import functools
import os
from itertools import dropwhile
from pathlib import Path

from warpstore.checker.analysis.flow import Flow
from warpstore.checker.findings import Frame
from warpstore.compiler.cuda_cpp import GENERATED, INCLUDE_DIR
from warpstore.ptx import tree
from warpstore.ptx.paths import unescape
from warpstore.ptx.printer import render_instruction

_SYNCHRONIZING_HEADERS = tuple(
    str(INCLUDE_DIR / "warpstore" / each) for each in ("partition_lock.cuh", "skiplist")
)
# A folder that holds one of these files belongs to a library. The folder's name is not enough: many
# users keep their own kernels in one called `triton`.
_LIBRARY_MARKERS = (
    *("cuda_runtime.h", "cuda/std/version"),
    "np/arrayobj.py",  # numba and numba-cuda
    "cupy/carray.cuh",
    "language/semantic.py",  # Triton
)


def is_ours(path: str) -> bool:
    """Return whether the file is one of warpstore's headers."""
    return Path(path).is_relative_to(INCLUDE_DIR)


@functools.cache
def is_user_file(path: str) -> bool:
    """Return whether the file is user code, and not warpstore's or a library's."""
    if is_ours(path) or Path(path).name.startswith("__nv_") or path.startswith("/usr/include/"):
        return False
    folders = Path(path).parents if Path(path).is_absolute() else ()
    marks = (folder / mark for folder in folders for mark in _LIBRARY_MARKERS)
    return not any(os.access(mark, os.F_OK) for mark in marks)


class Origins:
    def __init__(self, module: tree.Module, flow: Flow, unsaved: tuple[str, str] | None) -> None:
        self._files = {index: unescape(path) for index, path in module.files.items()}
        self._flow = flow
        self._unsaved = unsaved

    def in_our_headers(self, node: int) -> bool:
        """Return whether the node is in warpstore's headers, or in toolkit code that they call."""
        paths = (path for path, _ in self.lines(node) if is_ours(path) or is_user_file(path))
        return is_ours(next(paths, ""))

    def orders_user_data(self, node: int) -> bool:
        """Return whether the node is in a header whose atomics order the user's data too.

        A shared log's gate and a skip list pass that data from a writer to its reader.
        """
        return any(path.startswith(_SYNCHRONIZING_HEADERS) for path, _ in self.lines(node))

    def in_toolkit(self, node: int) -> bool:
        lines = self.lines(node)
        return bool(lines) and not is_user_file(lines[0][0]) and not self.in_our_headers(node)

    def frames(self, node: int) -> tuple[Frame, ...]:
        """Return the inlining stack, innermost first, or the PTX line if it has no line info."""
        frames = tuple(Frame(*each, self._text(*each)) for each in self.lines(node))
        return frames or (self._in_ptx(node),)

    def user_frame(self, node: int) -> Frame:
        """Return the innermost frame in user code, or else the outermost frame."""
        frames = self.frames(node)
        return next((each for each in frames if is_user_file(each.file)), frames[-1])

    def _in_ptx(self, node: int) -> Frame:
        instruction = self._flow.code[node]
        return Frame("<ptx>", instruction.line, render_instruction(instruction))

    def lines(self, node: int, depth: int = 0) -> list[tuple[str, int]]:
        """Return the file and line at each level of inlining, innermost first.

        A function that was not inlined is followed to its callers, if they are all on one line.
        """
        code, owners, source = self._flow.code, self._flow.owners, node
        # Code that the compiler merged or generated has line 0, so use the preceding instruction's.
        while (location := code[source].location) and not location.line:
            if not source or owners[source - 1] is not owners[node]:
                break
            source -= 1
        chain = location.chain() if location else ()
        lines = [(self._files[each.file], each.line) for each in chain if each.file in self._files]
        lines = [each for each in lines if each[1] and each[0] != GENERATED]
        callers = self._flow.callers.get(self._flow.owners[node].name, [])
        if (
            depth < 16
            and 0 < len(callers) <= 4
            and not any(is_user_file(path) for path, _ in lines)
        ):
            outer = [self.lines(call, depth + 1) for call in callers]
            if len(callers) > 1:  # the call path is unknown, but may have one user line
                outer = [list(dropwhile(lambda e: not is_user_file(e[0]), each)) for each in outer]
            if len({tuple(each[:1]) for each in outer}) == 1:
                lines += outer[0]
        return lines

    def _text(self, path: str, line: int) -> str:
        text = ""
        if self._unsaved and path == self._unsaved[0]:
            text = self._unsaved[1]
        else:
            with contextlib.suppress(OSError):
                text = Path(path).read_text("utf-8", "replace") if Path(path).is_file() else ""
        return "".join(text.split("\n")[line - 1 : line]).strip("\ufeff \t\r")
