"""The native runtime that runs a grid: scheduler, warp and block collectives, address checks.

`scheduler`, `run_queue`, `fibers`, `services`, `collectives`, `addressing` and `livelock` are
written in a subset of Python, which `lowering` compiles. Python never calls them. They use only
64-bit words and the records of `state`, so they can run on a fiber's stack, with no interpreter and
no allocator.
"""
