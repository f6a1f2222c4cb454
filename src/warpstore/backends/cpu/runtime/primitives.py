"""Runtime operations that need LLVM IR or assembly."""

import platform
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar

from warpstore.backends.cpu.runtime.records import Record
from warpstore.backends.cpu.runtime.state import Thread
from warpstore.errors import DeviceError

F = TypeVar("F", bound=Callable[..., Any])

LANES = 16
LANE_BYTES = 4
Lanes = Annotated[int, "vector"]
_VECTOR, _HALF = f"<{LANES} x i32>", f"<{LANES // 2} x i32>"

OUTLINED: set[Callable[..., Any]] = set()


def outlined(function: F) -> F:
    """Keep a long function, which never suspends its thread, from being inlined."""
    OUTLINED.add(function)
    return function


@dataclass(frozen=True)
class Primitive:
    """A parameter is an i64 unless it is named "lanes"."""

    parameters: tuple[str, ...]
    body: str
    attributes: str = "alwaysinline"
    returns_lanes: bool = False

    @property
    def vectors(self) -> list[bool]:
        return [self.returns_lanes, *(each == "lanes" for each in self.parameters)]

    def __call__(self, *arguments: Any) -> NoReturn:
        raise TypeError("only compiled code can call a primitive")

    def definition(self, name: str) -> str:
        result, *types = (_VECTOR if each else "i64" for each in self.vectors)
        parameters = ", ".join(map("{} %{}".format, types, self.parameters))
        head = f"define {result} @{name}({parameters}) nounwind {self.attributes}"
        return f"{head} {{\n{self.body}\n}}\n"


@dataclass(frozen=True)
class _Switch:
    """The assembly for a context switch. Its C arguments are: old thread, new thread, function."""

    suspend: str
    resume: str
    start: str


def _pairs(instruction: str) -> str:
    registers = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)]
    registers += [f"d{n}, d{n + 1}" for n in range(8, 16, 2)]
    return "".join(f"{instruction} {pair}, [sp, #{16 * i}]\n" for i, pair in enumerate(registers))


_X86_SAVED = ["rbp", "rbx", "r12", "r13", "r14", "r15"]
_X86_64 = _Switch(
    suspend="".join(f"pushq %{each}\n" for each in _X86_SAVED)
    + "movq %rsp, (%rdi)\nmovq (%rsi), %rsp\n",
    resume="".join(f"popq %{each}\n" for each in reversed(_X86_SAVED)) + "retq",
    start="movq %rsi, %rdi\nxorl %ebp, %ebp\npushq %rbp\njmpq *%rdx",
)
_AARCH64 = _Switch(
    suspend=f"sub sp, sp, #160\n{_pairs('stp')}"
    + "mov x9, sp\nstr x9, [x0]\nldr x9, [x1]\nmov sp, x9\n",
    resume=f"{_pairs('ldp')}add sp, sp, #160\nret",
    start="mov x0, x1\nmov x29, xzr\nmov x30, xzr\nmov x16, x2\nbr x16",
)
SWITCHES = {"x86_64": _X86_64, "aarch64": _AARCH64, "arm64": _AARCH64}


def _assembly(parameters: tuple[str, ...], text: str) -> Primitive:
    escaped = text.replace("\n", "\\0A")
    body = f'call void asm sideeffect "{escaped}", "~{{memory}}"()\nunreachable'
    # `optnone` keeps LLVM from concluding that the function never returns.
    return Primitive(parameters, body, "naked noinline optnone")


def context_switches(machine: str) -> tuple[Primitive, Primitive]:
    if machine not in SWITCHES:
        raise DeviceError(f"the cpu device runs on x86-64 and AArch64, and this is {machine}")
    switch = SWITCHES[machine]
    return (
        _assembly(("old", "new"), switch.suspend + switch.resume),
        _assembly(("old", "new", "function"), switch.suspend + switch.start),
    )


_resume, _start = context_switches(platform.machine())
# Both suspend the first thread. `start_fiber` calls the function, which must never return, with
# the second thread as its argument and on that thread's stack.
resume_fiber: Callable[[Thread, Thread], None] = _resume
start_fiber: Callable[[Thread, Thread, Callable[[Thread], None]], None] = _start

DECLARATIONS = f"""
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.cttz.i64(i64, i1)
declare i64 @llvm.ctpop.i64(i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare {_VECTOR} @llvm.ctlz.v{LANES}i32({_VECTOR}, i1)
declare {_VECTOR} @llvm.ctpop.v{LANES}i32({_VECTOR})
declare i32 @llvm.vector.reduce.or.v{LANES}i32({_VECTOR})
"""


def _load(bits: int) -> Primitive:
    return Primitive(
        ("address",),
        f"""%at = inttoptr i64 %address to ptr
        %value = load i{bits}, ptr %at, align 1
        %word = {"zext" if bits < 64 else "bitcast"} i{bits} %value to i64
        ret i64 %word""",
    )


def _store(bits: int) -> Primitive:
    return Primitive(
        ("address", "word"),
        f"""%at = inttoptr i64 %address to ptr
        %value = {"trunc" if bits < 64 else "bitcast"} i64 %word to i{bits}
        store i{bits} %value, ptr %at, align 1
        ret i64 0""",
    )


def _lanewise(call: str) -> Primitive:
    body = f"%result = call {_VECTOR} @llvm.{call}\nret {_VECTOR} %result"
    return Primitive(("lanes",), body, returns_lanes=True)


def _shuffle(kind: str, x: str, y: str, picks: Iterable[int]) -> str:
    indices = [f"i32 {each}" for each in picks]
    return f"shufflevector {kind} {x}, {kind} {y}, <{len(indices)} x i32> <{', '.join(indices)}>"


lowest_bit: Callable[[int], int] = Primitive(
    ("word",), "%index = call i64 @llvm.cttz.i64(i64 %word, i1 false)\nret i64 %index"
)
count_bits: Callable[[int], int] = Primitive(
    ("word",), "%count = call i64 @llvm.ctpop.i64(i64 %word)\nret i64 %count"
)
load: Callable[[int], int] = _load(64)
load32: Callable[[int], int] = _load(32)
load16: Callable[[int], int] = _load(16)
load8: Callable[[int], int] = _load(8)
store: Callable[[int, int], None] = _store(64)
store32: Callable[[int, int], None] = _store(32)
store16: Callable[[int, int], None] = _store(16)
store8: Callable[[int, int], None] = _store(8)
copy: Callable[[int, int, int], None] = Primitive(
    ("target", "source", "count"),
    """%to = inttoptr i64 %target to ptr
    %from = inttoptr i64 %source to ptr
    call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)
    ret i64 0""",
)
prefetch: Callable[[int], None] = Primitive(
    ("address",),
    """%at = inttoptr i64 %address to ptr
    call void @llvm.prefetch.p0(ptr %at, i32 0, i32 3, i32 1)
    ret i64 0""",
)
fill: Callable[[int, int, int], None] = Primitive(
    ("address", "value", "count"),
    """%at = inttoptr i64 %address to ptr
    %byte = trunc i64 %value to i8
    call void @llvm.memset.p0.i64(ptr %at, i8 %byte, i64 %count, i1 false)
    ret i64 0""",
)
call: Callable[[Any, int | Record], int] = Primitive(
    ("address", "argument"),
    """%function = inttoptr i64 %address to ptr
    %result = call i64 %function(i64 %argument)
    ret i64 %result""",
)
call3: Callable[[int, int, int, int], int] = Primitive(
    ("address", "a", "b", "c"),
    """%function = inttoptr i64 %address to ptr
    %result = call i64 %function(i64 %a, i64 %b, i64 %c)
    ret i64 %result""",
)
nanoseconds: Callable[[], int] = Primitive(
    (),
    f"""%time = alloca [2 x i64]
    call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
    %parts = load [2 x i64], ptr %time
    %seconds = extractvalue [2 x i64] %parts, 0
    %fraction = extractvalue [2 x i64] %parts, 1
    %whole = mul i64 %seconds, 1000000000
    %total = add i64 %whole, %fraction
    ret i64 %total""",
)

splat: Callable[[int], Lanes] = Primitive(("lanes",), f"ret {_VECTOR} %lanes", returns_lanes=True)
load_lanes: Callable[[int], Lanes] = Primitive(
    ("address",),
    f"""%at = inttoptr i64 %address to ptr
    %lanes = load {_VECTOR}, ptr %at, align 4
    ret {_VECTOR} %lanes""",
    returns_lanes=True,
)
store_lanes: Callable[[int, Lanes], None] = Primitive(
    ("address", "lanes"),
    f"""%at = inttoptr i64 %address to ptr
    store {_VECTOR} %lanes, ptr %at, align 4
    ret i64 0""",
)
splat_halves: Callable[[int, int], Lanes] = Primitive(
    ("low", "high"),
    f"""%first = trunc i64 %low to i32
    %second = trunc i64 %high to i32
    %x = insertelement {_HALF} poison, i32 %first, i32 0
    %y = insertelement {_HALF} poison, i32 %second, i32 0
    %lanes = {_shuffle(_HALF, "%x", "%y", (each & LANES // 2 for each in range(LANES)))}
    ret {_VECTOR} %lanes""",
    returns_lanes=True,
)
load_halves: Callable[[int, int], Lanes] = Primitive(
    ("low", "high"),
    f"""%first = inttoptr i64 %low to ptr
    %second = inttoptr i64 %high to ptr
    %x = load {_HALF}, ptr %first, align 4
    %y = load {_HALF}, ptr %second, align 4
    %lanes = {_shuffle(_HALF, "%x", "%y", range(LANES))}
    ret {_VECTOR} %lanes""",
    returns_lanes=True,
)
store_halves: Callable[[int, int, Lanes], None] = Primitive(
    ("low", "high", "lanes"),
    f"""%first = inttoptr i64 %low to ptr
    %second = inttoptr i64 %high to ptr
    %x = {_shuffle(_VECTOR, "%lanes", "poison", range(LANES // 2))}
    %y = {_shuffle(_VECTOR, "%lanes", "poison", range(LANES // 2, LANES))}
    store {_HALF} %x, ptr %first, align 4
    store {_HALF} %y, ptr %second, align 4
    ret i64 0""",
)
leading_zeros: Callable[[Lanes], Lanes] = _lanewise(f"ctlz.v{LANES}i32({_VECTOR} %lanes, i1 false)")
count_ones: Callable[[Lanes], Lanes] = _lanewise(f"ctpop.v{LANES}i32({_VECTOR} %lanes)")
any_lane: Callable[[Lanes], int] = Primitive(
    ("lanes",),
    f"""%all = call i32 @llvm.vector.reduce.or.v{LANES}i32({_VECTOR} %lanes)
    %word = zext i32 %all to i64
    ret i64 %word""",
)


def bits(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits, lowest first. Compiled code can loop over this call."""
    return (index for index in range(mask.bit_length()) if mask >> index & 1)
