"""Compiling LLVM IR to object code, and linking object code into this process."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from warpstore import ptx
from warpstore.backends.cpu.runtime import exports, lowering
from warpstore.compiler import diskcache

# Kernels with more lines of IR than this are not optimised. They consist mostly of the cache's or
# the checker's slow paths, which spend their time in the scheduler, so optimising gains little and
# takes five times as long.
_MAX_OPTIMISED_LINES = 10_000


class Library:
    """Linked code, which stays in memory for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        names = list(exports)
        # Each library has its own engine, so that dropping the library frees everything. JITLink
        # keeps an object's sections together; the default linker may place them too far apart for
        # their relocations.
        self._engine = llvm.create_lljit_compiler(_target(2), use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(self._engine, "code")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}


@functools.cache
def runtime(part: str) -> Library:
    """Return a part of the native runtime, compiling it on first use."""
    code = diskcache.cached("cpu", [identity(), "runtime", part], lambda: _compile_runtime(part))
    return Library(code, map(lowering.symbol, exports.PARTS[part]), {})


@functools.cache
def identity() -> str:
    """Return a cache key for everything besides the PTX that affects the generated code."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(ptx.__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return " ".join([digest.hexdigest(), llvmlite.__version__, *_host()])


def compile_kernel(text: str) -> tuple[bytes, int]:
    """Return a kernel's object code, and a bound on the extra stack bytes that spills may need.

    The PTX is already optimised, so the passes only put registers in SSA form and simplify the
    control-flow graph.
    """
    is_large = text.count("\n") > _MAX_OPTIMISED_LINES
    target = _target(0 if is_large else 1)
    with llvm.create_context() as context, _parse(text, target, context) as module:
        builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(0))
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        # Without optimisation, each value may take a stack word of its own, and a phi two.
        spilled = 16 * str(module).count(" = ") if is_large else 0
        return bytes(target.emit_object(module)), spilled


def _compile_runtime(part: str) -> bytes:
    target = _target(2)
    functions, primitives = lowering.lower(exports.PARTS[part])
    with llvm.create_context() as context, _parse(functions, target, context) as module:
        module.link_in(_parse(primitives, target, context))
        options = llvm.create_pipeline_tuning_options(2)
        options.loop_unrolling = options.loop_vectorization = False
        builder = llvm.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
        return bytes(target.emit_object(module))


def _parse(text: str, target: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    return module


@functools.cache
def _host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _target(level: int) -> llvm.TargetMachine:
    triple, cpu, features = _host()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=level, reloc="pic", codemodel="small"
    )
