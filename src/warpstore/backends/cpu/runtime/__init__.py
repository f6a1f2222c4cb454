"""The native runtime that runs a grid: scheduler, collectives, address checks, copies, matrices.

`lowering` compiles a subset of Python, and `primitives` are what that subset cannot say. `records`
and `state` lay out the data. The other modules are written in the subset, and Python never runs a
launch with them. They need no interpreter and no allocator, so they can run on a fiber's stack.
"""
