"""Checks of the compiler libraries, headers and packages in use, and of their compatibility."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path

from warpstore.compiler import linker, nvrtc, nvvm, toolkit
from warpstore.compiler.finding import Finding
from warpstore.errors import CompileError

_VERSIONS: dict[toolkit.Component, Callable[[], tuple[int, int]]] = {
    toolkit.NVRTC: nvrtc.version,
    toolkit.NVJITLINK: linker.version,
    toolkit.NVVM: nvvm.version,
}
_CUDART_VERSION = re.compile(r"#define +CUDART_VERSION +(\d+)")
_TORCH_VERSION = re.compile(r"^__version__ *= *['\"]([^'\"]+)", re.M)
_TORCH_CUDA = re.compile(r"^cuda\b.*= *['\"]((\d+)[\d.]*)", re.M)


def check_installation() -> list[Finding]:
    return [
        _library("compiler", toolkit.NVRTC),
        _library("assembler", toolkit.NVJITLINK),
        _library("jit compiler", toolkit.NVVM),
        *map(_headers, toolkit.HEADERS),
        _bindings(),
        _torch(),
        *_newer_than_linker(),
        *_headers_older_than_compiler(),
    ]


def _library(subject: str, component: toolkit.Component) -> Finding:
    if component is toolkit.NVVM and not toolkit.find(component):
        advice = "Only Python kernels need it: pip install '.[jit]' in warpstore's folder."
        return Finding(subject, f"{component.name} not found", advice)
    try:
        release = _dotted(_VERSIONS[component]())
    except (CompileError, nvvm.NvvmError) as error:
        advice = f"Run pip uninstall {component.package}, and install warpstore again."
        return Finding(subject, str(error), advice, fatal=component is toolkit.NVRTC)
    release = _wheel_version(component) or release
    return Finding(subject, f"{component.name} {release}, {toolkit.path_of(component)}")


def _headers(component: toolkit.Component) -> Finding:
    if not (folder := toolkit.find(component)):
        advice = f"Kernels that include them need: pip install {component.package}"
        return Finding("headers", f"{component.name} not found", advice)
    named = " ".join(filter(None, [component.name, _wheel_version(component)]))
    return Finding("headers", f"{named}, {folder}")


def _bindings() -> Finding:
    from cuda import bindings

    return Finding("bindings", f"cuda-bindings {bindings.__version__}")


def _torch() -> Finding:
    """Report PyTorch's version. Read it from its files, since importing it takes seconds."""
    spec = importlib.util.find_spec("torch")
    try:
        text = Path((spec and spec.origin) or "").with_name("version.py").read_text()
        (found,) = _TORCH_VERSION.findall(text)
    except (ValueError, OSError):
        return Finding("PyTorch", "not installed")
    if not (cuda := _TORCH_CUDA.search(text)):
        return Finding("PyTorch", f"{found}, built without CUDA")
    found = f"{found}, built for CUDA {cuda[1]}"
    if int(cuda[2]) != toolkit.MAJOR:
        found += f"; it uses its own libraries, and warpstore those for CUDA {toolkit.MAJOR} above"
    return Finding("PyTorch", found)


def _newer_than_linker() -> list[Finding]:
    releases = {}
    for component, version in _VERSIONS.items():
        try:
            releases[component] = version()
        except (CompileError, nvvm.NvvmError):
            continue  # already reported by _library
    if not (assembler := releases.get(toolkit.NVJITLINK)):
        return []
    return [
        Finding(
            "mismatch",
            f"{component.name} {_dotted(release)} is newer than nvJitLink {_dotted(assembler)}",
            "Python kernels are slower, since their calls are not inlined. "
            f"Run: pip install '{component.package}=={_dotted(assembler)}.*'",
        )
        for component, release in releases.items()
        if release > assembler
    ]


def _headers_older_than_compiler() -> list[Finding]:
    """Report headers older than NVRTC, whose later releases drop some 16-bit float functions."""
    try:
        compiler, headers = nvrtc.version(), _headers_release()
    except CompileError:
        return []
    if headers >= compiler:
        return []
    found = f"the runtime headers {_dotted(headers)} are older than NVRTC {_dotted(compiler)}"
    advice = (
        "Some conversions of 16-bit floats may not link. "
        f"Run: pip install '{toolkit.RUNTIME_HEADERS.package}=={_dotted(compiler)}.*'"
    )
    return [Finding("mismatch", found, advice)]


def _headers_release() -> tuple[int, int]:
    text = toolkit.path_of(toolkit.RUNTIME_HEADERS).read_text(errors="replace")
    found = _CUDART_VERSION.search(text)
    major, rest = divmod(int(found[1]) if found else 0, 1000)
    return major, rest // 10


def _wheel_version(component: toolkit.Component) -> str | None:
    """Return the version of the component's wheel, or None if it is from an installed toolkit."""
    folders = toolkit.path_of(component).parents
    homes = [str(each.parent) for each in folders if each.name == "nvidia"]
    wheels = importlib.metadata.distributions(name=component.package, path=homes[:1])
    return next((each.version for each in wheels), None)


def _dotted(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"
