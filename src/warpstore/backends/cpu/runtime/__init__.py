"""The native code that runs a grid: scheduler, warp and block collectives, address checks.

`scheduler`, `collectives`, `addressing` and `spins` are written in a subset of Python, which
`lowering` compiles. Python never calls them. They use nothing but 64-bit words and the records of
`state`, so they can run on a fiber's stack, with no interpreter and no allocator.
"""
