"""A cluster's barrier, and the addresses of other blocks' shared memory."""

from warpstore.backends.cpu.runtime import services
from warpstore.backends.cpu.runtime.state import RANK_SHIFT
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.transfers import ORDERS
from warpstore.backends.cpu.translate.unit import I64

_RANKS = 0xFF
_BARRIER = {"arrive": services.arrive_at_cluster, "wait": services.wait_for_cluster}


def _barrier(e: Emitter) -> None:
    e.allow(_BARRIER, ORDERS, ["cluster", "aligned"])
    e.service(e.choice(_BARRIER), e.site())


def _map_address(e: Emitter) -> None:
    e.allow(["shared::cluster", "u32", "u64"])
    b, (target, address, rank) = e.builder, e.operands(3)
    elsewhere = b.and_(e.word(address, e.type()), I64(~(_RANKS << RANK_SHIFT)))
    e.write(target, b.or_(elsewhere, b.shl(b.and_(e.word(rank), I64(_RANKS)), I64(RANK_SHIFT))))


def _rank_of_address(e: Emitter) -> None:
    e.allow(["shared::cluster", "u32", "u64"])
    b, (target, address) = e.builder, e.operands(2)
    e.write(target, b.and_(b.lshr(e.word(address, e.type()), I64(RANK_SHIFT)), I64(_RANKS)))


HANDLERS: dict[str, Handler] = {
    "barrier.cluster": _barrier,
    "mapa": _map_address,
    "getctarank": _rank_of_address,
}
