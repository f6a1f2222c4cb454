"""Translation of an entry, with everything that it reaches, to one LLVM module."""

import graphlib
import math

from llvmlite import ir

from warpstore.backends.cpu.program import Program
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import Hint
from warpstore.backends.cpu.translate.function import LOCAL_ALIGNMENT, translate_function
from warpstore.backends.cpu.translate.unit import I64, Unit
from warpstore.errors import CompileError
from warpstore.ptx import tree


def translate(module: tree.Module, name: str) -> tuple[Program, str]:
    """Return the metadata that a launch of the kernel needs, and the kernel's LLVM IR."""
    entry = module.definitions.get(name)
    if entry is None or entry.kind != "entry":
        raise CompileError(f"the PTX has no kernel named {name}")
    if tree.Directive("address_size", ("64",)) not in module.items:
        raise CompileError("the cpu device needs PTX with .address_size 64")

    unit = Unit(module)
    unit.function(entry)
    frame_bytes = local_bytes = 0
    while unit.untranslated:
        function = translate_function(unit, unit.untranslated.pop())
        frame_bytes += function.frame_bytes
        local_bytes += function.local_bytes + LOCAL_ALIGNMENT
    unit.layout.initialize()

    dynamic_shared_offset = unit.layout.dynamic_shared_offset()
    unit.dynamic_shared.initializer = I64(dynamic_shared_offset)
    unit.dynamic_shared.global_constant, unit.dynamic_shared.linkage = True, "internal"
    # The table's length is known only now. Its uses see only a pointer, so they stay valid.
    unit.hints.value_type = ir.ArrayType(I64, unit.hint_count * Hint.nbytes() // WORD + 1)
    unit.hints.initializer = unit.hints.value_type(None)
    placements, count = unit.layout.placements, len(entry.parameters)
    largest_block = _dimensions(entry, "maxntid")
    largest_cluster = _dimensions(entry, "maxclusterrank")
    program = Program(
        sites=unit.sites,
        parameters=placements[:count],
        variables=placements[count:],
        relocations=unit.layout.relocations,
        name=name,
        hint_count=unit.hint_count,
        dynamic_shared_offset=dynamic_shared_offset,
        frame_bytes=frame_bytes,
        local_bytes=local_bytes,
        recursive=_has_cycle(unit.callees),
        max_threads=math.prod(largest_block) if largest_block else None,
        required_block=_dimensions(entry, "reqntid"),
        required_cluster=_dimensions(entry, "reqnctapercluster"),
        max_cluster_blocks=largest_cluster[0] if largest_cluster else None,
        needs_cluster=tree.Directive("explicitcluster") in entry.directives,
        extensions=sorted(unit.extensions),
    )
    return program, str(unit.module)


def _dimensions(entry: tree.Function, name: str) -> list[int] | None:
    for directive in entry.directives:
        if directive.name == name:
            if not all(each.isdecimal() for each in directive.arguments):
                raise CompileError(f"PTX line {entry.line}: .{name} takes decimal numbers")
            return [*map(int, directive.arguments), 1, 1, 1][:3]
    return None


def _has_cycle(callees: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError:
        return True
    return False
