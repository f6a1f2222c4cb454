"""A PTX tree to LLVM IR, for one entry and the functions that it can reach.

Every function becomes `void f(i64 thread, ptr result..., ptr parameter...)`. An instruction that
the device lacks becomes a fault, which is raised only if a thread gets there.
"""
