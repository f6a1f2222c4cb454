"""The fixes that depend on a finding's instructions, and not only on its kind."""

from warpstore.checker.analysis.sites import Role, Site
from warpstore.checker.layout import Queue

_THEN = "in the issuing thread, and then a barrier for any other"
_WAITS = {
    Queue.COPIES: f"commit the copy, and let a cp.async.wait_group cover it {_THEN}",
    Queue.BULK: f"commit the copy, and let a cp.async.bulk.wait_group{{}} cover it {_THEN}",
    Queue.SIGNALLED: "wait for the copy's phase at its mbarrier, with the right parity and bytes",
    Queue.PRODUCTS: "let each warpgroup's wgmma.wait_group precede the release of its operands",
}


def advice_for(kind: str, earlier: Site, later: Site, space: str) -> str | None:
    if kind == "out-of-bounds":
        return "sync the cluster before using another block's shared memory, and before that exits"
    if kind == "missing-proxy-fence":
        suffix = "shared::cta" if space == "shared" else "global"
        return f"put a fence.proxy.async.{suffix} after the write and before the barrier"
    if earlier.role is Role.MBARRIER or later.role is Role.MBARRIER:
        return "put a barrier between the mbarrier's initialisation and its uses"
    if later.role is Role.SIGNAL and later.queue is Queue.SIGNALLED:
        return "let the phase expect the bytes of all its copies, or wait for it before the next"
    if later.role in (Role.ARRIVE, Role.SIGNAL):
        return "give the mbarrier a count of all its arrivals, or wait for a phase before the next"
    if kind == "missing-async-wait":
        site = earlier if earlier.is_async else later
        return _WAITS[site.queue].format(".read" * site.reads)
    return None
