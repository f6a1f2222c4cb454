"""PTX to machine code with nvJitLink, so that the driver's age does not limit the PTX."""

import contextlib
import math
import re
from collections.abc import Callable

from warpstore.backends.protocol import Function
from warpstore.compiler import diskcache, linker, toolkit
from warpstore.errors import CompileError
from warpstore.ptx import versions

_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)([af]?)(.*)", re.M)
_OUR_FUNCTIONS = "_ZN2ws6detail"
# A kernel is given the registers of its hungriest callee. Left alone, the rare miss path takes all
# there are, which cuts the occupancy and the largest block of every kernel that can miss.
_CALLEE_REGISTERS = 40
_MOST_CALLEE_REGISTERS, _MOST_REGISTERS, _REGISTER_FILE = 64, 255, 65536
_ENTRY = re.compile(r"\.entry\s[^{;]*\{")
_DYNAMIC_SHARED = re.compile(r"\.extern\s+\.shared\s+\.align\s+(\d+)")
_STATIC_SHARED = re.compile(r"\.shared\s+\.[^;]*(?<!\[\]);")
_REGISTER_LIMIT = re.compile(r"\.maxnreg\s+(\d+)")
_OCCUPANCY = re.compile(r"\.(?:maxntid|minnctapersm)\s+([\d,\s]+)")


def load_ptx(
    ptx: str, architecture: int, driver: tuple[int, int], load: Callable[[bytes], Function]
) -> Function:
    """Call `load` with a cubin, or with PTX where only the driver can assemble it."""
    in_driver = versions.of_cuda(*driver)

    def by_driver() -> Function:
        return load(versions.lower(ptx, in_driver).encode() + b"\0")

    if not linker.supports(architecture) or _linker_misaligns(ptx):
        return by_driver()
    try:
        cubin = assemble(ptx, architecture)
    except CompileError:
        if min(versions.declared(ptx), in_driver) > _newest():
            with contextlib.suppress(CompileError):  # the assembler's error says more
                return by_driver()
        raise
    return load(cubin)


def assemble(ptx: str, architecture: int) -> bytes:
    target = _TARGET.search(ptx)
    variant = target[2] if target and int(target[1]) == architecture else ""
    debug = target is not None and "debug" in target[3]
    options = [f"-arch=sm_{architecture}{variant}", *(["-g", "-O0"] if debug else ["-lineinfo"])]
    if _OUR_FUNCTIONS in ptx:
        options.append(f"-Xptxas=-func-maxrregcount={_callee_registers(ptx)}")
    inputs = [ptx, toolkit.identity(toolkit.NVJITLINK), *options]
    return diskcache.cached("cubin", inputs, lambda: _assemble(ptx, options))


def _linker_misaligns(ptx: str) -> bool:
    """nvJitLink starts dynamic shared memory after the static, at a multiple of only 16 bytes."""
    alignments = map(int, _DYNAMIC_SHARED.findall(ptx))
    return max(alignments, default=0) > 16 and _STATIC_SHARED.search(ptx) is not None


def _callee_registers(ptx: str) -> int:
    """Return the registers for callees. Kernels that state a limit give what they have."""
    # Around `wgmma` a call spills the accumulators anyway, so the callee may as well have the room.
    allowed, most = [], _MOST_REGISTERS if "wgmma." in ptx else _MOST_CALLEE_REGISTERS
    for entry in _ENTRY.findall(ptx):
        threads = math.prod(int(n) for each in _OCCUPANCY.findall(entry) for n in each.split(","))
        has_bound = ".minnctapersm" in entry and ".maxntid" in entry
        limit = _REGISTER_LIMIT.search(entry)
        stated = int(limit[1]) if limit else _CALLEE_REGISTERS
        allowed.append(_REGISTER_FILE // threads // 8 * 8 if has_bound else stated)
    return max(min([most, *allowed]), 32)


def _assemble(ptx: str, options: list[str]) -> bytes:
    declared, newest = versions.declared(ptx), _newest()
    try:
        return linker.assemble(versions.lower(ptx, newest), options)
    except CompileError as error:
        if declared <= newest:
            raise
        raise CompileError(
            f"{error}\nIt is PTX {declared[0]}.{declared[1]}, and the installed nvJitLink reads up "
            f"to {newest[0]}.{newest[1]}. If it has newer instructions, it needs a newer "
            f"{toolkit.NVJITLINK.package} or a newer driver."
        ) from None


def _newest() -> versions.Version:
    return versions.of_cuda(*linker.version())
