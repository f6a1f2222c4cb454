"""CUDA C++ to PTX with NVRTC. It needs no GPU and no driver."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from warpstore.compiler import diskcache, nvrtc, toolkit
from warpstore.compiler.includes import reachable_headers
from warpstore.compiler.parameters import Parameter
from warpstore.errors import CompileError
from warpstore.ptx.signature import declared_parameters

INCLUDE_DIR = Path(__file__).parents[1] / "include"
# The file name of the C++ that is generated for a Python kernel. Reports omit its lines.
GENERATED = str(INCLUDE_DIR / "warpstore" / "generated.cu")

_KERNEL_NAME = re.compile(r"(?:::)?([A-Za-z_]\w*)(?:::\w+)*(?: *<[\w :,<>*&+\-.()\[\]]*>)?", re.A)
_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(?:\([\w, .]*\))?", re.A)
# -D also applies to NVRTC's built-in header, which a macro named T breaks. So only the macros that
# this header may read are passed with -D, and the rest are defined above the source.
_FOR_NVRTC = re.compile(r"NDEBUG$|_|CUDA_")
_MANGLED_INTEGER = re.compile(r"Li(\d+)E")
# Options that make the compiler read files which the scan of #include lines would not find.
_READS_FILES = re.compile(r"\s*(-I|--?include|--pre-include|--?(use-)?pch)")


class Compiled(NamedTuple):
    ptx: str
    entry: str
    parameters: list[Parameter]
    # The file name and text of a source that is not on disk.
    source: tuple[str, str] | None = None


def compile_source(
    source: str,
    name: str,
    architecture: int,
    include_dirs: Iterable[str | os.PathLike[str]],
    defines: Mapping[str, object],
    options: Iterable[str],
) -> Compiled:
    """Compile the kernel `name` to PTX, through the disk cache, and describe its parameters."""
    if not isinstance(source, str) or not isinstance(name, str):
        raise TypeError("the source and the kernel's name are both str")
    named = _KERNEL_NAME.fullmatch(name)
    if not named:
        raise ValueError(f"{name!r} is not a kernel's name, such as 'saxpy' or 'f<float>'")
    if "\0" in source:
        raise ValueError("the source holds a NUL character; was it read with the wrong encoding?")
    directories = [*map(_directory, _as_list(include_dirs, "include_dirs")), INCLUDE_DIR]
    extra = [_one_line(option) for option in _as_list(options, "options")]
    macros = {macro: _macro_body(macro, value) for macro, value in defines.items()}
    flags = [
        *_default_options(architecture, extra),
        *(f"-I{path}" for path in (*directories, *toolkit.include_directories())),
        *(f"-D{macro}={body}" for macro, body in macros.items() if _FOR_NVRTC.match(macro)),
        *extra,
    ]
    lines = [f"#define {m} {body}" for m, body in macros.items() if not _FOR_NVRTC.match(m)]
    lines += ["#line 1"] * bool(lines) + [source.removeprefix("\ufeff")]
    text = "\n".join(lines).encode(errors="surrogateescape")
    file_name = f"{named[1]}.cu"
    build = functools.partial(_build, text, file_name, name, flags)
    headers = None if any(map(_READS_FILES.match, extra)) else reachable_headers(text, directories)
    if headers is None:
        return _decode(build(), (file_name, source))
    inputs: list[str | bytes] = [toolchain_identity(), text, _probe(), name, *flags]
    for path, content in headers.items():
        inputs += [str(path), content]
    return _decode(diskcache.cached("ptx", inputs, build), (file_name, source))


def compile_unit(source: str, file_name: str, architecture: int) -> bytes:
    """Compile to LTO-IR, for linking with another compiler's output."""
    return nvrtc.to_lto_ir(source.encode(), file_name, _unit_flags(architecture))


def compile_relocatable(source: str, file_name: str, architecture: int) -> str:
    """Compile to relocatable PTX, for linking with another compiler's output."""
    flags = [*_unit_flags(architecture), "-rdc=true"]
    return nvrtc.to_ptx(source.encode(), file_name, [], flags)[0]


def target_for(architecture: int) -> int:
    """Return the newest architecture that NVRTC supports and the device can run."""
    supported = nvrtc.architectures()
    return max((known for known in supported if known <= architecture), default=supported[0])


def toolchain_identity() -> str:
    """Return a cache key that changes when NVRTC or its headers are reinstalled, in any version."""
    return " ".join(map(toolkit.identity, (toolkit.NVRTC, *toolkit.HEADERS)))


def _unit_flags(architecture: int) -> list[str]:
    directories = (INCLUDE_DIR, *toolkit.include_directories())
    return [*_default_options(architecture, []), *(f"-I{each}" for each in directories)]


def _as_list(values: Iterable[Any], what: str) -> list[Any]:
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{what} is a list, as in {what}=[{values!r}]")
    return list(values)


def _directory(path: str | os.PathLike[str]) -> Path:
    if not Path(path).is_dir():
        raise ValueError(f"the include directory {os.fspath(path)!r} does not exist")
    return Path(path).resolve()


def _one_line(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a compiler option is a str, not {text!r}")
    if re.search(r"[\0\r\n]", text):
        raise ValueError(f"an option or macro must be one line: {text!r}")
    return text


def _macro_body(macro: str, value: object) -> str:
    if not _MACRO_NAME.fullmatch(macro):
        raise ValueError(f"{macro!r} is not a macro's name")
    body = str(1 if value is None else int(value) if isinstance(value, bool) else value)
    if body.rstrip().endswith("\\") or body.rfind("/*") > body.rfind("*/"):
        raise ValueError(f"the macro {macro} must be one line, and {body!r} continues past it")
    return _one_line(body)


def _default_options(architecture: int, chosen: list[str]) -> list[str]:
    defaults = {
        f"-arch=compute_{target_for(architecture)}": ("-arch", "--gpu-architecture"),
        "-std=c++17": ("-std", "--std"),
        "-lineinfo": ("-G", "--device-debug", "-lineinfo", "--generate-line-info"),
    }
    return [
        option
        for option, overrides in defaults.items()
        if not any(given.startswith(overrides) for given in chosen)
    ]


@functools.cache
def _probe() -> bytes:
    return b"\n\n" + Path(__file__).with_name("signature_probe.cuh").read_bytes()


def _build(text: bytes, file_name: str, name: str, flags: list[str]) -> bytes:
    signature = f"&__ws_probe::__signature<decltype(__ws_probe::__parameters({name}))>"
    try:
        ptx, lowered = nvrtc.to_ptx(text + _probe(), file_name, [name, signature], flags)
    except CompileError as error:
        # Compile again without the probe, so that the log covers only the user's code.
        try:
            nvrtc.to_ptx(text, file_name, [], flags)
        except CompileError as own:
            raise CompileError(f"{name} did not compile:\n{own}") from None
        reason = str(error).partition("error: ")[2].partition("\n")[0]
        if "__ws_probe" in reason:
            reason = "a template needs its arguments, and an overloaded name is ambiguous"
        raise CompileError(f"the source has no __global__ function {name}: {reason}") from None
    # NVRTC prefixes the name with the working directory, where no such file exists.
    return json.dumps(
        [ptx.replace(f'"{Path.cwd() / file_name}"', f'"{file_name}"'), *lowered]
    ).encode()


def _decode(stored: bytes, source: tuple[str, str]) -> Compiled:
    ptx, entry, signature = json.loads(stored)
    numbers = [int(number) for number in _MANGLED_INTEGER.findall(signature)]
    described = zip(*[iter(numbers)] * 6, strict=True)
    parameters = [
        Parameter.from_probe(declared, *each)
        for declared, each in zip(declared_parameters(ptx, entry), described, strict=True)
    ]
    return Compiled(ptx, entry, parameters, source)
