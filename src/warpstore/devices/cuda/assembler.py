"""PTX to machine code with nvJitLink, so that the driver's age does not limit the PTX."""

import re

from cuda.bindings import nvjitlink

from warpstore.devices import diskcache
from warpstore.errors import CompileError

_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)([af]?)(.*)", re.M)


def assemble(ptx: str, architecture: int) -> bytes:
    target = _TARGET.search(ptx)
    variant = target[2] if target and int(target[1]) == architecture else ""
    debug = target is not None and "debug" in target[3]
    options = [f"-arch=sm_{architecture}{variant}", *(["-g", "-O0"] if debug else ["-lineinfo"])]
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
