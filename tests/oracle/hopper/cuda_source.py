"""An sm_90a program as CUDA C++, one step to a line."""

from oracle.cuda_source import KERNEL, condition
from oracle.hopper.program import SCENARIO_BYTES

HEADER = """\
using u64 = unsigned long long; using u8 = unsigned char;
__device__ __forceinline__ unsigned at(void* p) {{ return __cvta_generic_to_shared(p); }}
__device__ __forceinline__ unsigned at(void* p, unsigned rank) {{
  unsigned q; asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(q) : "r"(at(p)), "r"(rank));
  return q; }}
__device__ __forceinline__ bool elected() {{
  unsigned is; asm volatile("{{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }}"
  : "=r"(is)); return is; }}
extern "C" __global__ void {cluster} {kernel}(u8* data, const u8* given, const u8* maps) {{
  __shared__ __align__(1024) u8 tile[{size}]; __shared__ __align__(8) u8 mbarriers[256];
  const int b = blockIdx.x, t = threadIdx.x;
  unsigned short h; unsigned r, r2, r3, r4; u64 l, token;"""


class Source:
    def __init__(self, program):
        self.program = program
        size = program.dialect.cluster_size
        cluster = f"__cluster_dims__({size})" * (size > 1)
        self.lines = HEADER.format(cluster=cluster, kernel=KERNEL, size=SCENARIO_BYTES).splitlines()
        self.line_of = {}
        for scenario in program.scenarios:
            blocks = scenario.blocks
            self.lines.append(
                f"  if (b >= {blocks.start} && b < {blocks.stop}) {{ int d[4] = {{}};"
            )
            for loop in scenario.loops:
                self.add(loop)
            self.lines.append("  }")
        self.text = "\n".join([*self.lines, "}"])

    def add(self, loop):
        if loop.count > 1:
            self.lines.append(f'    _Pragma("unroll 1") for (int i = 0; i < {loop.count}; i++) {{')
        for step in loop.steps:
            guard = condition(step.threads, self.program.dialect.block_size)
            if step.rounds is not None:
                guard = f"({guard}) && i >= {step.rounds.start} && i < {step.rounds.stop}"
            if step.elected:
                guard = f"({guard}) && elected()"
            self.lines.append(f"    if ({guard}) {{ {step.statement} }}")
            self.line_of[step] = len(self.lines)
        if loop.count > 1:
            self.lines.append("    }")
