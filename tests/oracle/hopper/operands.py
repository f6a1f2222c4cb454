"""Inline PTX statements, and their address operands."""

ARRAYS = {"global": "data", "given": "given", "shared": "tile", "mbarrier": "mbarriers"}


def ptx(text, *inputs, outputs=()):
    return f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'


def pointer(span):
    return f"{ARRAYS[span.space]} + {span.address}"


def is_remote(span, threads):
    return span.owner is not None and any(thread.block != span.owner for thread in threads)


def state_space(span, threads):
    if span.owner is None:
        return "global"
    return "shared::cluster" if is_remote(span, threads) else "shared::cta"


def address(span, threads):
    """The operand of a span in its state space. A cluster has two blocks."""
    if span.owner is None:
        return f'"l"(__cvta_generic_to_global({pointer(span)}))'
    rank = f", {span.owner % 2}" * is_remote(span, threads)
    return f'"r"(at({pointer(span)}{rank}))'


def generic_address(span, threads):
    if is_remote(span, threads):
        return f'"l"(__cluster_map_shared_rank({pointer(span)}, {span.owner % 2}))'
    return f'"l"({pointer(span)})'
