"""The register copy of a thread's state, which the fast paths use. See device/quick.cuh."""

from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.instrument.snippets import statements
from warpstore.ptx import tree

_COPY = "{%ws_thread0, %ws_thread1, %ws_thread2, %ws_thread3}"
LOAD_COPY = f"ld.shared.v4.b32 {_COPY}, [%ws_self];"
# Stores only if the floor has moved, so that the CPU device can still detect a spin loop.
STORE_COPY = f"""{{
    .reg .b32 %ws_floor; .reg .pred %ws_ahead;
    ld.shared.b32 %ws_floor, [%ws_self+8]; setp.ne.u32 %ws_ahead, %ws_floor, %ws_thread2;
    @%ws_ahead st.shared.v4.b32 [%ws_self], {_COPY};
}}"""


def with_copy_reloads(body: tree.Scope, *, write_back: bool) -> tree.Scope:
    """Reload the copy after each call, which may change the state in shared memory.

    With `write_back`, the copy may be newer than that state, so store it before each call too.
    """
    before, after = statements(STORE_COPY * write_back), statements(LOAD_COPY)

    def around_a_call(statement: tree.Statement) -> list[tree.Statement]:
        is_call = isinstance(statement, tree.Instruction) and statement.opcode == "call"
        return [*before, statement, *after] if is_call else [statement]

    return rewritten(body, around_a_call)
