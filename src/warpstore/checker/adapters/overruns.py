"""Names the argument that an out-of-bounds access went through.

The CPU device names the nearest allocation. Tensors lie close together, so that is often another.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping

from warpstore.checker.analysis.program import Program
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.errors import KernelError
from warpstore.ptx.printer import render_instruction
from warpstore.runtime.observer import Span

_OVERRUN = re.compile(
    r"(?P<access>.*out-of-bounds global .*? at (?P<address>0x[0-9a-f]+)).*"
    r"(?P<place>\n.*\n *PTX line \d+: (?P<instruction>.*))"
)


@contextlib.contextmanager
def naming_the_argument(compiled: Compiled, pointers: Mapping[int, Span]) -> Iterator[None]:
    """Correct the error of a launch. `pointers` has each pointer's bounds, by its position."""
    try:
        yield
    except KernelError as error:
        if found := _OVERRUN.match(str(error)):
            address = int(found["address"], 16)
            if spans := _sources(compiled, pointers, found["instruction"]):
                start, nbytes, name = min(spans, key=lambda each: abs(address - each.address))
                where = f"offset {address - start} in {name}, which has {nbytes} bytes"
                error.args = (f"{found['access']}: {where}{found['place']}",)
        raise


def _sources(compiled: Compiled, pointers: Mapping[int, Span], instruction: str) -> list[Span]:
    """Return the arguments that an instruction's address can derive from, if that is known."""
    program = Program(compiled)
    solved = program.provenance.solve({(position, 0): position for position in pointers})
    positions = {
        position
        for number, site in program.sites.items()
        if site.space == "global" and render_instruction(site.instruction) == instruction
        for position in solved.targets(program.nodes[number], site)
    }
    return [pointers[each] for each in positions] if positions <= pointers.keys() else []
