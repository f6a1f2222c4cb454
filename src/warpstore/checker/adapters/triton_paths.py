"""Makes a Triton kernel's PTX name the source files of this process.

Triton's cache is keyed by a kernel's text, so a project that was copied or moved gets PTX that
names the files of whichever copy ran first.
"""

import dataclasses
import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from triton.runtime import JITFunction

from warpstore.checker.adapters.kernels import escape_path
from warpstore.ptx import tree
from warpstore.ptx.paths import unescape


def with_current_paths(module: tree.Module, source: Any) -> tree.Module:
    """Correct the paths in a kernel's line info and assertions. `source` is its `ASTSource`."""
    named = {index: unescape(path) for index, path in module.files.items()}
    # The first is the kernel's own file, which may have had another name too.
    known = {named[1]: source.fn.fn.__code__.co_filename} if 1 in named else {}
    files = _source_files([source.fn, *source.constants.values()])
    known = {path: path for path in files} | known
    unnamed = files - {known.get(path) for path in named.values()}

    def current(path: str) -> str:
        return known.get(path) or _counterpart(path, unnamed)

    def corrected(item: tree.Item) -> tree.Item:
        if isinstance(item, tree.File):
            return dataclasses.replace(item, path=escape_path(current(named[item.index])))
        if isinstance(item, tree.Variable) and item.name.startswith("assertFile_"):
            text = bytes(each.value for each in cast(Iterable[tree.Integer], item.initializer))
            string = os.fsencode(current(os.fsdecode(text.rstrip(b"\0")))) + b"\0"
            values = tuple(map(tree.Integer, string))
            return dataclasses.replace(item, shape=(len(values),), initializer=values)
        return item

    return tree.Module(tuple(map(corrected, module.items)))


def _source_files(roots: Iterable[object]) -> set[str]:
    """Return the files of the Triton functions among `roots`, and of all that those refer to."""
    functions, pending = dict[int, Any](), list(roots)
    while pending:
        if not isinstance(function := pending.pop(), JITFunction) or id(function) in functions:
            continue
        functions[id(function)] = function
        code, scopes = function.fn.__code__, [function.get_capture_scope()]
        for scope in scopes:
            values = [scope[name] for name in (*code.co_names, *code.co_freevars) if name in scope]
            modules = (vars(each) for each in values if isinstance(each, ModuleType))
            scopes += [each for each in modules if not any(each is seen for seen in scopes)]
            pending += values
    return {each.fn.__code__.co_filename for each in functions.values()}


def _counterpart(path: str, files: set[str]) -> str:
    """Return the file whose path ends most like this one, or `path` if no single file does."""

    def common_ending(file: str) -> int:
        pairs = zip(reversed(Path(path).parts), reversed(Path(file).parts), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    most = max(map(common_ending, files), default=0)
    best = [each for each in files if common_ending(each) == most]
    return best[0] if most and len(best) == 1 else path
