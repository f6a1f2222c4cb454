"""PTX to machine code with nvJitLink, so that the driver's age does not limit the PTX."""

import re

from warpstore.devices import diskcache, linker

_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)([af]?)(.*)", re.M)
_OUR_FUNCTIONS = "_ZN2ws6detail"
# A kernel is given the registers of its hungriest callee. Left alone, the rare miss path takes all
# there are, which cuts the occupancy and the largest block of every kernel that can miss.
_CALLEE_REGISTERS = 48


def assemble(ptx: str, architecture: int) -> bytes:
    target = _TARGET.search(ptx)
    variant = target[2] if target and int(target[1]) == architecture else ""
    debug = target is not None and "debug" in target[3]
    options = [f"-arch=sm_{architecture}{variant}", *(["-g", "-O0"] if debug else ["-lineinfo"])]
    if _OUR_FUNCTIONS in ptx:
        options.append(f"-Xptxas=-func-maxrregcount={_CALLEE_REGISTERS}")
    inputs = [ptx, linker.version(), *options]
    return diskcache.cached("cubin", inputs, lambda: linker.assemble(ptx, options))
