"""nvJitLink. It needs no GPU and no driver."""

from collections.abc import Iterable, Sequence

from cuda.bindings import nvjitlink

from warpstore.errors import CompileError


def assemble(ptx: str, options: Sequence[str]) -> bytes:
    inputs = [(nvjitlink.InputType.PTX, ptx.encode() + b"\0", "kernel.ptx")]
    return _link(inputs, options, "the PTX did not assemble")


def link_to_ptx(units: Iterable[bytes], target: int) -> str:
    """One module from several of LTO-IR, with calls between them inlined."""
    inputs = [(nvjitlink.InputType.LTOIR, unit, f"unit{n}") for n, unit in enumerate(units)]
    options = [f"-arch=sm_{target}", "-lto", "-ptx", "-lineinfo"]
    return _link(inputs, options, "the kernel did not link").rstrip(b"\0").decode(errors="replace")


def version() -> str:
    return repr(nvjitlink.version())


def _link(inputs: Iterable[tuple[int, bytes, str]], options: Sequence[str], failure: str) -> bytes:
    size_of, fetch = nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin
    if "-ptx" in options:
        size_of, fetch = nvjitlink.get_linked_ptx_size, nvjitlink.get_linked_ptx
    handle = nvjitlink.create(len(options), list(options))
    try:
        for kind, data, name in inputs:
            nvjitlink.add_data(handle, kind, data, len(data), name)
        nvjitlink.complete(handle)
        linked = bytearray(size_of(handle))
        fetch(handle, linked)
        return bytes(linked)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle) + 1)
        nvjitlink.get_error_log(handle, log)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        raise CompileError(f"{failure}:\n{text or error}") from None
    finally:
        nvjitlink.destroy(handle)
