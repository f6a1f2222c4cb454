"""Changing a process's exit status from an exit hook, which Python has no call for."""

import ctypes

# A handler for the C library's on_exit. Python has gone by then, so it is machine code.
_HANDLER = """
declare void @exit(i32)
define void @fail_if_successful(i32 %status, ptr %unused) {
  %byte = trunc i32 %status to i8
  %is_zero = icmp eq i8 %byte, 0
  br i1 %is_zero, label %fail, label %keep
fail:
  call void @exit(i32 1)
  unreachable
keep:
  ret void
}"""

has_failed = False


def fail() -> None:
    """Make the process exit with 1 if it would have with 0. All other exit hooks still run."""
    global has_failed
    if has_failed:
        return
    has_failed = True
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_HANDLER), machine)
    engine.finalize_object()
    handler = engine.get_function_address("fail_if_successful")
    engine.detach()  # so that the code is never freed
    ctypes.CDLL(None).on_exit(ctypes.c_void_p(handler), None)
