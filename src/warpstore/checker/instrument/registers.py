"""The copy of a thread's state that the quick checks keep in registers. See device/quick.cuh."""

from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.instrument.snippets import statements
from warpstore.ptx import tree

_COPY = "{%ws_thread0, %ws_thread1, %ws_thread2, %ws_thread3}"
LOAD_COPY = f"ld.shared.v4.b32 {_COPY}, [%ws_self];"
# Only if the floor has moved, so that the CPU device still sees a spin as one.
STORE_COPY = f"""{{
    .reg .b32 %ws_floor; .reg .pred %ws_ahead;
    ld.shared.b32 %ws_floor, [%ws_self+8]; setp.ne.u32 %ws_ahead, %ws_floor, %ws_thread2;
    @%ws_ahead st.shared.v4.b32 [%ws_self], {_COPY};
}}"""


def keeping_the_copy(body: tree.Scope, *, runs_ahead: bool) -> tree.Scope:
    """Any call may change the state. It must first be stored if the copy `runs_ahead` of it."""
    before, after = statements(STORE_COPY * runs_ahead), statements(LOAD_COPY)

    def around_a_call(statement: tree.Statement) -> list[tree.Statement]:
        is_call = isinstance(statement, tree.Instruction) and statement.opcode == "call"
        return [*before, statement, *after] if is_call else [statement]

    return rewritten(body, around_a_call)
