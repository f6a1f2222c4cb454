"""The table of sm_90a's dense matrix instructions, in the notation of `operations.table`."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from warpstore.backends.cpu.operations.table import expand

ELEMENT_BITS = {
    **{"b1": 1, "s4": 4, "u4": 4, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8},
    **{"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32, "f64": 64},
}


def _wide(k: int, widths: Sequence[int] = range(8, 257, 8)) -> str:
    return "|".join(f"m64n{n}k{k}" for n in widths)


_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))
_FP8, _INT8, _INT4 = "e4m3|e5m2.e4m3|e5m2", "s32.s8|u8.s8|u8", "s32.s4|u4.s4|u4"
_F64 = "rn|rz|rm|rp?.f64.f64.f64.f64"
_ANY, _K16 = "row|col.row|col", "m16n16k16|m8n32k16|m32n8k16"

# The types are those of D, A, B and C. `wgmma` omits C, and `wmma` omits A and B if they are f16.
_PATTERNS = {
    "mma.sync.aligned": [
        f"m8n8k4.{_ANY}.f16|f32.f16.f16.f16",
        f"m8n8k4.{_ANY}.f32.f16.f16.f32",
        *(f"m16n8k8|m16n8k16.row.col.{d}.f16.f16.{d}" for d in ("f16", "f32")),
        "m16n8k8|m16n8k16.row.col.f32.bf16.bf16.f32",
        "m16n8k4|m16n8k8.row.col.f32.tf32.tf32.f32",
        *(f"m16n8k16|m16n8k32.row.col.{d}.{_FP8}.{d}" for d in ("f16", "f32")),
        f"m8n8k4|m16n8k4|m16n8k8|m16n8k16.row.col.{_F64}",
        f"m8n8k16|m16n8k16|m16n8k32.row.col.satfinite?.{_INT8}.s32",
        f"m8n8k32|m16n8k32|m16n8k64.row.col.satfinite?.{_INT4}.s32",
        "m8n8k128|m16n8k128|m16n8k256.row.col.s32.b1.b1.s32.xor|and.popc",
    ],
    "wmma.mma": [
        f"sync.aligned.{_ANY}.{_K16}.f16|f32.f16|f32",
        f"sync.aligned.{_ANY}.{_K16}.f32.bf16.bf16.f32",
        f"sync.aligned.{_ANY}.m16n16k8.f32.tf32.tf32.f32",
        f"sync.aligned.{_ANY}.m8n8k4.{_F64}",
        *(f"sync.aligned.{_ANY}.{_K16}.s32.{t}.{t}.s32.satfinite?" for t in ("s8", "u8")),
        *(f"sync.aligned.row.col.m8n8k32.s32.{t}.{t}.s32.satfinite?" for t in ("s4", "u4")),
        "xor|and.popc.sync.aligned.row.col.m8n8k128.s32.b1.b1.s32",
    ],
    "wgmma.mma_async.sync.aligned": [
        f"{_wide(16)}.f16|f32.f16.f16",
        f"{_wide(16)}.f32.bf16.bf16",
        f"{_wide(8)}.f32.tf32.tf32",
        f"{_wide(32)}.f16|f32.{_FP8}",
        f"{_wide(32, _INTEGER_WIDTHS)}.satfinite?.{_INT8}",
        f"{_wide(256, _INTEGER_WIDTHS)}.s32.b1.b1.and.popc",
    ],
    "wmma.load": [
        f"a|b.sync.aligned.row|col.{_K16}.f16|bf16|s8|u8",
        "a|b.sync.aligned.row|col.m16n16k8.tf32",
        "a|b|c.sync.aligned.row|col.m8n8k4.f64",
        *(f"{each}.m8n8k32.s4|u4" for each in ("a.sync.aligned.row", "b.sync.aligned.col")),
        *(f"{each}.m8n8k128.b1" for each in ("a.sync.aligned.row", "b.sync.aligned.col")),
        f"c.sync.aligned.row|col.{_K16}.f16|f32|s32",
        "c.sync.aligned.row|col.m16n16k8.f32",
        "c.sync.aligned.row|col.m8n8k32|m8n8k128.s32",
    ],
    "wmma.store.d.sync.aligned.row|col": [
        f"{_K16}.f16|f32|s32",
        "m16n16k8.f32",
        "m8n8k4.f64",
        "m8n8k32|m8n8k128.s32",
    ],
}
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")


class MatrixForm(NamedTuple):
    """A matrix instruction. As in ptxas, only the order of the types and of the layouts matters."""

    opcode: str
    m: int
    n: int
    k: int
    layouts: tuple[str, ...]
    types: tuple[str, ...]
    flags: frozenset[str]

    @classmethod
    def parse(cls, opcode: str, modifiers: Sequence[str]) -> "MatrixForm":
        shape = next(filter(None, map(_SHAPE.fullmatch, modifiers)), None)
        m, n, k = map(int, shape.groups()) if shape else (0, 0, 0)
        layouts = tuple(each for each in modifiers if each in ("row", "col"))
        types = tuple(each for each in modifiers if each in ELEMENT_BITS)
        flags = {*modifiers} - {*layouts, *types, shape[0] if shape else ""}
        return cls(opcode, m, n, k, layouts, types, frozenset(flags))

    def type_of(self, matrix: str) -> str:
        """Return the element type of the matrix "a", "b", "c" or "d"."""
        types = self.types
        spelled_out = {1: types * 4, 2: (types[0], "f16", "f16", types[-1]), 3: (*types, types[0])}
        return spelled_out.get(len(types), types)["dabc".index(matrix)]


@functools.cache
def forms() -> dict[MatrixForm, str]:
    """Return every form, with its usual spelling."""
    spellings = (
        each
        for prefix, patterns in _PATTERNS.items()
        for pattern in patterns
        for each in expand(f"{prefix}.{pattern}".split("."))
    )
    return {MatrixForm.parse(each[0], each[1:]): ".".join(each) for each in spellings}
