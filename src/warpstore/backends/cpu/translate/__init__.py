"""Translation of a PTX entry, and the functions that it can reach, to LLVM IR.

Every function becomes `void f(i64 thread, ptr result..., ptr parameter...)`. An unsupported
instruction becomes a fault, which is raised only if a thread executes it.
"""
