"""The PTX that the checker takes from a Numba kernel, which needs no GPU to make."""

import pytest

from warpstore.checker.adapters import numba_ptx
from warpstore.compiler import numba_cuda
from warpstore.ptx import parser, tree

pytest.importorskip("numba_cuda")


def test_lines_are_added_unless_that_would_change_the_kernel(monkeypatch):
    cuda, step = numba_cuda.load(), 1
    monkeypatch.setattr(cuda.codegen.CUDACodeLibrary, "_ensure_cc", lambda *_: (9, 0))

    @cuda.jit(device=True)
    def put(x, value):
        x[0] = value

    @cuda.jit
    def k(x):
        put(x, step)

    def lines_of_stores():
        ptx, entry = numba_ptx.with_lines(compiled, k)
        body = tree.walk(parser.parse(ptx).definitions[entry].body)
        (store,) = (each for each in body if getattr(each, "opcode", "") == "st")
        return [each.line for each in store.location.chain()] if store.location else []

    with numba_cuda.compiling_for(90):
        compiled = cuda.dispatcher._Kernel(k.py_func, (cuda.types.int32[::1],), **k.targetoptions)
        assert lines_of_stores() == [f.py_func.__code__.co_firstlineno + 2 for f in (put, k)]
        step = 2
        assert lines_of_stores() == []
