"""PTX to machine code with nvJitLink, so that the driver's age does not limit the PTX."""

import re

from cuda.bindings import nvjitlink

from warpstore.devices import diskcache
from warpstore.errors import CompileError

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
    inputs = [ptx, repr(nvjitlink.version()), *options]
    return diskcache.cached("cubin", inputs, lambda: _link(ptx.encode() + b"\0", options))


def _link(ptx: bytes, options: list[str]) -> bytes:
    handle = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle) + 1)
        nvjitlink.get_error_log(handle, log)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        raise CompileError(f"the PTX did not assemble:\n{text or error}") from None
    finally:
        nvjitlink.destroy(handle)
