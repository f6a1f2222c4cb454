"""Probes with the same operands share a kernel, in which each thread takes one case."""

from collections import defaultdict
from dataclasses import dataclass
from string import Template

import numpy as np
from instructions import samples
from instructions.probes import PROBES, Probe

from warpstore.backends.cpu.operations import width

# Compile time grows faster than a kernel does.
PROBES_EACH = 128

PROLOGUE = Template("""\
.version 8.3
.target sm_90
.address_size 64

.visible .entry probe(.param .u64 operands, .param .u64 answers, .param .u64 cells)
{
.shared .align 8 .b8 shared_cells[$shared_bytes];
.reg .pred %q, %r1_<6>;
.reg .b16 %h, %r16_<6>;
.reg .b32 %t, %thread, %shared, %alternate, %r32_<6>;
.reg .b64 %in, %out, %global, %generic, %r64_<6>;
mov.u32 %thread, %tid.x;
and.b32 %t, %thread, 1;
shl.b32 %alternate, 0x55555555, %t;
mov.u32 %shared, shared_cells;
mad.lo.u32 %shared, %thread, 8, %shared;
mov.u32 %t, %ctaid.x;
mad.lo.u32 %thread, %t, $block, %thread;
ld.param.u64 %in, [operands];
ld.param.u64 %out, [answers];
ld.param.u64 %generic, [cells];
cvta.to.global.u64 %in, %in;
cvta.to.global.u64 %out, %out;
mad.wide.u32 %in, %thread, 8, %in;
mad.wide.u32 %out, %thread, 8, %out;
mad.wide.u32 %generic, %thread, 16, %generic;
cvta.to.global.u64 %global, %generic;
""").substitute(block=samples.BLOCK, shared_bytes=8 * samples.BLOCK)


def register_width(type_name):
    return 1 if width(type_name) == 1 else max(16, width(type_name))


def registers(letters, types):
    return {
        letter: f"%r{register_width(type_name)}_{'abcdxy'.index(letter)}"
        for letter, type_name in zip(letters, types, strict=False)
    }


def load(register, type_name, offset):
    if width(type_name) == 1:
        return f"ld.global.b16 %h, [%in+{offset}]; setp.ne.b16 {register}, %h, 0;"
    return f"ld.global.b{register_width(type_name)} {register}, [%in+{offset}];"


def store(register, type_name, offset):
    if width(type_name) == 1:
        return f"selp.b16 %h, 1, 0, {register}; st.global.b16 [%out+{offset}], %h;"
    return f"st.global.b{register_width(type_name)} [%out+{offset}], {register};"


@dataclass(frozen=True)
class Kernel:
    name: str
    probes: list[Probe]

    @property
    def cases(self):
        return samples.cases(self.probes[0].sources)

    @property
    def shape(self):
        """Of the answers: a row of uint64 for each result of each probe."""
        return sum(len(probe.results) for probe in self.probes), self.cases.operands.shape[1]

    def ptx(self):
        rows, count = self.shape
        offsets = iter(range(0, 8 * count * rows, 8 * count))
        types = self.probes[0].sources
        sources = registers("abcd", types)
        lines = [load(each, types[at], 8 * count * at) for at, each in enumerate(sources.values())]
        for probe in self.probes:
            results = registers("xy", probe.results)
            lines.append(Template(probe.code).substitute(sources | results))
            lines += map(store, results.values(), probe.results, offsets)
        return PROLOGUE + "\n".join(lines) + "\nret;\n}\n"

    def run(self, dev):
        """Each probe's answers by name, as uint64 [result, case]."""
        count = self.shape[1]
        answers, cells = dev.zeros(self.shape, "uint64"), dev.zeros(2 * count, "uint64")
        operands = dev.asarray(self.cases.operands)
        kernel = dev.load_ptx(self.ptx(), "probe")
        kernel.launch(count // samples.BLOCK, samples.BLOCK, operands, answers, cells)
        return self.by_probe(answers.numpy())

    def by_probe(self, answers):
        ends = np.cumsum([len(probe.results) for probe in self.probes])
        names = [probe.name for probe in self.probes]
        return dict(zip(names, np.split(answers, ends[:-1]), strict=True))


def group(probes):
    groups = defaultdict(list)
    for probe in probes:
        groups["-".join([probe.family, *probe.sources])].append(probe)
    for name, members in groups.items():
        for start in range(0, len(members), PROBES_EACH):
            yield Kernel(f"{name}-{start // PROBES_EACH}", members[start : start + PROBES_EACH])


KERNELS = list(group(PROBES))
