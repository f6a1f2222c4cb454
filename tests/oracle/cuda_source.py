"""A program as CUDA C++, one step to a line."""

from collections import defaultdict
from itertools import groupby

from oracle.program import SCENARIO_BYTES, Barrier, Exit, Memory, MemoryFence

KERNEL = "random_program"
HEADER = f"""\
using u64 = unsigned long long;
extern "C" __global__ void {KERNEL}(unsigned char* data, u64* seen) {{
  __shared__ __align__(16) unsigned char tile[{SCENARIO_BYTES}];
  const int b = blockIdx.x, t = threadIdx.x;
  unsigned short h, h2; unsigned r, r2, r3, r4; u64 l, l2;"""
BASES = {
    ("global", False): '"l"(__cvta_generic_to_global(data) + {})',
    ("global", True): '"l"(data + {})',
    ("shared", False): '"r"(unsigned(__cvta_generic_to_shared(tile)) + {})',
    ("shared", True): '"l"(tile + {})',
}
REGISTERS = {1: "h", 2: "h", 4: "r", 8: "l", 16: "l"}  # both a variable and its asm constraint
VECTORS = {2: (1, ["h", "h2"]), 4: (2, ["h", "h2"]), 8: (4, ["r", "r2"])}
VECTORS[16] = (4, ["r", "r2", "r3", "r4"])
HIGH_HALF_FACTOR = 0x9E3779B97F4A7C15


def as_recorded(value):
    """A slot has 8 bytes, so a wider value is folded."""
    return (value + (value >> 64) * HIGH_HALF_FACTOR) % 2**64


class Source:
    def __init__(self, program):
        self.program = program
        self.lines = HEADER.splitlines()
        self.line_of = {}
        for scenario in program.scenarios:
            self.add(scenario)
        self.text = "\n".join([*self.lines, "}"])

    def add(self, scenario):
        names = {step: f"saw{slot}" for slot, step in enumerate(scenario.recorded)}
        self.lines.append(f"  if (b >= {scenario.blocks.start} && b < {scenario.blocks.stop}) {{")
        if names:
            self.lines.append(f"    u64 {', '.join(f'{name} = 0' for name in names.values())};")
        for step in scenario.steps:
            self.lines.append(f"    {self.guarded(step, names)}")
            self.line_of[step] = len(self.lines)
        self.lines += [f"    {save}" for save in self.saves(names)]
        self.lines.append("  }")

    def saves(self, names, threads=None):
        for slot, (step, name) in enumerate(names.items()):
            if threads is None or threads & step.threads:
                index = f"(b * {self.program.block_size} + t) * {self.program.slots} + {slot}"
                guard = condition(step.threads, self.program.block_size)
                yield f"if ({guard}) seen[{index}] = {name};"

    def guarded(self, step, names):
        guard = condition(step.threads, self.program.block_size)
        match step:
            case Barrier():
                # Threads that have exited are left out by the device, not by the condition.
                whole_block = step.statement == "__syncthreads();"
                guard = f"b == {min(step.threads).block}" if whole_block else guard
                statement = step.statement
            case MemoryFence():
                statement = fence_statement(step)
            case Exit():
                # With a return, the compiler could move the stores to the end of the kernel.
                saves = " ".join(self.saves(names, step.threads))
                statement = f'{saves} asm volatile("exit;" ::: "memory");' if saves else "return;"
            case Memory():
                statement = memory_statement(step, names.get(step))
                if step.only_if:
                    guard = f"({guard}) && {names[step.only_if[0]]} == {step.only_if[1]}"
        return f"if ({guard}) {{ {statement} }}"


def condition(threads, block_size):
    indices = defaultdict(list)
    for thread in sorted(threads):
        indices[thread.block].append(thread.index)
    terms = []
    for block, chosen in indices.items():
        for _, group in groupby(enumerate(chosen), lambda pair: pair[1] - pair[0]):
            run = [index for _, index in group]
            if len(run) == block_size:
                terms.append(f"b == {block}")
            elif len(run) == 1:
                terms.append(f"b == {block} && t == {run[0]}")
            else:
                terms.append(f"b == {block} && t >= {run[0]} && t <= {run[-1]}")
    return terms[0] if len(terms) == 1 else " || ".join(f"({term})" for term in terms)


def fence_statement(fence):
    if fence.order == "sc":
        suffix = {"cta": "_block", "gpu": "", "sys": "_system"}[fence.scope]
        return f"__threadfence{suffix}();"
    return f'asm volatile("fence.acq_rel.{fence.scope};" ::: "memory");'


def memory_statement(step, name):
    statement = assembly(step)
    if name is None:
        return statement
    size = step.word.size
    result = f"l + l2 * {HIGH_HALF_FACTOR}ull" if size == 16 else REGISTERS[size]
    statement = f"{statement} {name} = {result};"
    if step.until == "locked":
        # A held lock is odd. A free one names its last holder, so the next has to guess it.
        retry = f"if ({name} == guess) break; if ({name} % 2 == 0) guess = {name};"
        return f"for (unsigned guess = 0;;) {{ {statement} {retry} }}"
    if step.until is not None:
        waiting = f"{name} == 0" if step.until == "nonzero" else f"{name} != {step.until}"
        return f"do {{ {statement} }} while ({waiting});"
    return statement


def mnemonic(step):
    parts = [step.opcode if step.opcode in ("ld", "st", "red") else "atom"]
    if step.order != "weak":
        parts += ["volatile"] if step.order == "volatile" else [step.order, step.scope]
    if not step.generic:
        parts.append(step.word.space)
    if step.opcode not in ("ld", "st"):
        parts.append("add" if step.opcode == "red" else step.opcode)
    return ".".join(parts)


def assembly(step):
    size = step.word.size
    offset = f"{step.word.address}" + (f" + t * {step.stride}" if step.stride else "")
    inputs = [BASES[step.word.space, step.generic].format(offset)]
    element, registers = size, [REGISTERS[size]]
    if step.vector:
        element, registers = VECTORS[size]
    elif size == 16:
        element, registers = 8, ["l", "l2"]
    count = len(registers)
    outputs = [] if step.opcode in ("st", "red") else [f'"={r[0]}"({r})' for r in registers]
    address = f"[%{len(outputs)}]"
    results = ", ".join(f"%{n}" for n in range(count))
    parts = (step.value >> 8 * element * n & 256**element - 1 for n in range(count))
    values = ", ".join(map(hex, parts))
    prologue = epilogue = ""
    if step.vector:
        suffix, results, values = f"v{count}.b{8 * element}", f"{{{results}}}", f"{{{values}}}"
    elif size == 16:
        prologue = f"{{ .reg .b128 old, new; mov.b128 new, {{{values}}}; "
        epilogue = f" mov.b128 {{{results}}}, old; }}" if outputs else " }"
        suffix, results, values = "b128", "old", "new"
    else:
        suffix = f"{'b' if step.opcode in ('exch', 'cas') else 'u'}{8 * size}"
    if step.until == "locked":
        inputs.append('"r"(guess)')
    expected = "%2" if step.until == "locked" else hex(step.expected)
    operands = {
        "ld": [results, address],
        "st": [address, values],
        "red": [address, values],
        "cas": [results, address, expected, values],
    }.get(step.opcode, [results, address, values])
    text = f"{prologue}{mnemonic(step)}.{suffix} {', '.join(operands)};{epilogue}"
    return f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'
