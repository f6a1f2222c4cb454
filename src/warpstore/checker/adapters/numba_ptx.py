"""Builds one PTX module for a Numba kernel, with the line numbers of its Python source."""

# ruff: noqa: SLF001  (Numba keeps a kernel's linked files and compile state private)

import contextlib
import functools
from dataclasses import replace
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

from warpstore.checker.analysis.flow import instructions
from warpstore.compiler.numba_cuda import (
    GRID_CALLS,
    GRID_SYNC,
    is_supported,
    without_source_parsing,
)
from warpstore.ptx import linking, parser, printer, symbols, tree
from warpstore.runtime.variables import declared_in


def with_lines(compiled: Any, dispatcher: Any) -> tuple[str, str]:
    """Return the PTX and the name of its entry."""
    library = compiled.library
    if dispatcher and not compiled.debug and not all("!dbg" in ir for ir in library.llvm_strs):
        compiled = _recompile_with_lines(compiled, dispatcher)
    return linked(library, compiled.library.get_asm_strs()), compiled.entry_name


def linked(library: Any, own: list[str]) -> str:
    """Return one module, of a library's `own` PTX and the files that it links."""
    capability = library._ensure_cc(None)
    texts = [
        *own,
        *(_ptx_of(each, capability) for each in library._linking_files),
        *([_grid_sync(capability)] if library.use_cooperative else []),
    ]
    if len(texts) > 1:
        module = linking.link([parser.parse(each) for each in texts])
        return printer.render(_without_void_results(module))
    return texts[0]


def _without_void_results(module: tree.Module) -> tree.Module:
    """Drop the result that Numba expects of a `void` C function, which only LTO forgives."""
    void = {name for name, each in module.definitions.items() if not each.results}
    dropped: set[str] = set()  # by the latest call

    def mend(statement: tree.Statement, _: object) -> tree.Statement:
        nonlocal dropped
        match statement:
            case tree.Instruction(opcode="call", operands=(tree.Arguments(), tree.Name(name), *_)):
                dropped = set(tree.names(statement.operands[:1])) if name in void else set()
                if dropped:
                    return replace(statement, operands=statement.operands[1:])
            # ptxas crashes on a load of a result that no call has set.
            case tree.Instruction(opcode="ld") if dropped & set(tree.names(statement.operands)):
                return tree.Scope(())
        return statement

    items = (
        symbols.rewrite_body(each, mend) if isinstance(each, tree.Function) else each
        for each in module.items
    )
    return tree.Module(tuple(items))


def _recompile_with_lines(compiled: Any, dispatcher: Any) -> Any:
    """Return a copy that has line information, or the original if the copy's code differs.

    It differs if a global that Numba froze has changed since. The user's own compilation is left
    alone, because Numba cannot link C++ into a kernel that has line information.
    """
    try:
        clone = _clone(dispatcher, {})
        options = clone.targetoptions | {"link": []}
        with without_source_parsing() if is_supported() else contextlib.nullcontext():
            recompiled = type(compiled)(clone.py_func, compiled.argument_types, **options)
    except Exception:
        return compiled
    return recompiled if _fingerprint(recompiled) == _fingerprint(compiled) else compiled


def _clone(dispatcher: Any, clones: dict[int, Any]) -> Any:
    """Copy a dispatcher with `lineinfo` on, along with the device functions that it names."""
    if id(dispatcher) in clones:
        return clones[id(dispatcher)]
    function, options = dispatcher.py_func, dispatcher.targetoptions | {"lineinfo": True}
    scope, originals = function.__globals__.copy(), function.__closure__ or ()
    cells = tuple(CellType() for _ in originals)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    clone = clones[id(dispatcher)] = type(dispatcher)(copy, options)

    def for_copy(value: Any) -> Any:
        # One that was given a signature converts its arguments, and a copy would not.
        is_generic = type(value) is type(dispatcher) and value._can_compile
        return _clone(value, clones) if is_generic and not value.targetoptions["debug"] else value

    for name in scope.keys() & function.__code__.co_names:
        scope[name] = for_copy(scope[name])
    for cell, original in zip(cells, originals, strict=True):
        cell.cell_contents = for_copy(original.cell_contents)
    return clone


def _fingerprint(compiled: Any) -> list[object]:
    """Return the code and its constants, without the names, which differ between compilations."""
    module = parser.parse(compiled.library.get_asm_str())
    code = (each for function in module.definitions.values() for each in instructions(function))
    return [
        *(each.initializer for each in declared_in(module) if each.initializer),
        *((each.mnemonic, *map(_constant, each.operands)) for each in code),
    ]


def _constant(operand: tree.Operand) -> object:
    return operand.offset if isinstance(operand, tree.Name | tree.Address) else operand


def _ptx_of(linked: Any, capability: tuple[int, ...]) -> str:
    """Return the PTX of a linked file or in-memory source. The latter gets its callers' lines."""
    from numba.cuda import CUSource, PTXSource

    if isinstance(linked, str) and linked.endswith(".cu"):
        return _compile(Path(linked).read_bytes(), str(Path(linked).absolute()), capability, True)
    if isinstance(linked, str) and linked.endswith(".ptx"):
        return _text(Path(linked).read_bytes())
    if isinstance(linked, CUSource):
        return _compile(linked.data, linked.name, capability, False)
    if isinstance(linked, PTXSource):
        return _text(linked.data)
    raise ValueError(f"it links {getattr(linked, 'name', linked)}, which is not source or PTX")


@functools.cache
def _grid_sync(capability: tuple[int, ...]) -> str:
    ptx = _compile(GRID_SYNC.read_bytes(), str(GRID_SYNC), capability, True)
    for wanted, ours in GRID_CALLS.items():
        ptx = ptx.replace(ours, wanted)
    return ptx


def _compile(source: str | bytes, name: str, capability: tuple[int, ...], lines: bool) -> str:
    from numba.cuda.cudadrv import nvrtc

    return _text(nvrtc.compile(source, name, capability, lineinfo=lines)[0].code)


def _text(ptx: str | bytes) -> str:
    return (ptx if isinstance(ptx, str) else ptx.decode(errors="replace")).rstrip("\0")
