"""The pure instructions of sm_90 as LLVM IR, bit-exact with an H100.

Operands and results are `iN` bit patterns, whatever their PTX type. The emitted code has no
branch, so the builder stays in its block; it never traps, never yields poison and leaves the host's
floating-point mode alone. Long sequences become internal functions of the builder's module.
"""

# Importing a family of instructions registers it in the table.
from . import approximate, compare, convert, floating, integer, logic  # noqa: F401
from .table import Operation, apply, forms, lookup, width

__all__ = ["Operation", "apply", "forms", "lookup", "width"]
