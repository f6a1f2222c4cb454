"""Instructions that threads execute together, and `nanosleep`."""

from collections.abc import Callable

from llvmlite import ir

from warpstore.backends.cpu.runtime import services
from warpstore.backends.cpu.runtime.state import Collective
from warpstore.backends.cpu.translate.emitter import Emitter, Handler, destinations
from warpstore.backends.cpu.translate.unit import I1, I32, I64, Unsupported
from warpstore.ptx import tree

# Computes a vote's result from the threads that voted true and those that took part. Both are
# masks, or both are counts.
VoteRule = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]

_VOTES: dict[str, VoteRule] = {
    "ballot": lambda b, yes, everyone: yes,
    "any": lambda b, yes, everyone: b.icmp_unsigned("!=", yes, I32(0)),
    "all": lambda b, yes, everyone: b.icmp_unsigned("==", yes, everyone),
    "uni": lambda b, yes, everyone: b.or_(
        b.icmp_unsigned("==", yes, I32(0)), b.icmp_unsigned("==", yes, everyone)
    ),
}
_TALLIES = {"popc": _VOTES["ballot"], "or": _VOTES["any"], "and": _VOTES["all"]}
_REDUCTIONS = {name: Collective[name.upper()] for name in ("add", "min", "max", "and", "or", "xor")}

# Computes the source lane from the own lane, the operand and the segment mask.
_SHUFFLES: dict[str, Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]] = {
    "up": lambda b, lane, operand, segment: b.sub(lane, operand),
    "down": lambda b, lane, operand, segment: b.add(lane, operand),
    "bfly": lambda b, lane, operand, segment: b.xor(lane, operand),
    "idx": lambda b, lane, operand, segment: b.or_(
        b.and_(lane, segment), b.and_(operand, b.not_(segment))
    ),
}


def _collective(
    e: Emitter, kind: Collective, mask: tree.Operand, value: ir.Value = 0, operand: ir.Value = 0
) -> list[ir.Value]:
    """Emit a warp collective. Return its result and the mask of the lanes that took part."""
    packed = e.service(services.join_collective, e.site(), kind, e.word(mask), value, operand)
    return e.split(packed, 2)


def _require_sync(e: Emitter) -> None:
    """Reject the forms without a mask, which PTX dropped at sm_70."""
    if "sync" not in e.instruction.modifiers:
        raise Unsupported


def _shuffle(e: Emitter) -> None:
    _require_sync(e)
    targets, value, selector, control, mask = e.operands(5)
    b, lane, packed = e.builder, e.constant("lane"), e.word(control)
    segment = b.and_(b.lshr(packed, I64(8)), I64(31))
    clamp = b.and_(packed, I64(31))
    bound = b.or_(b.and_(lane, segment), b.and_(clamp, b.not_(segment)))
    source = e.choice(_SHUFFLES)(b, lane, b.and_(e.word(selector), I64(31)), segment)
    in_range = b.icmp_signed(">=" if "up" in e.instruction.modifiers else "<=", source, bound)
    result, _ = _collective(
        e, Collective.SHUFFLE, mask, e.word(value), b.select(in_range, source, lane)
    )
    for target, each in zip(destinations(targets), (result, in_range), strict=True):
        e.write(target, each)


def _vote(e: Emitter) -> None:
    _require_sync(e)
    target, predicate, mask = e.operands(3)
    own = e.builder.shl(e.word(predicate, "pred"), e.constant("lane"))
    e.write(target, e.choice(_VOTES)(e.builder, *_collective(e, Collective.VOTE, mask, own)))


def _match(e: Emitter) -> None:
    targets, value, mask = e.operands(3)
    peers, group = _collective(e, Collective.MATCH, mask, e.word(value, e.type()))
    same = e.builder.icmp_unsigned("==", peers, group)
    if "all" in e.instruction.modifiers:
        peers = e.builder.select(same, group, I32(0))
    for target, each in zip(destinations(targets), (peers, same), strict=True):
        e.write(target, each)


def _reduce(e: Emitter) -> None:
    e.allow(_REDUCTIONS, ["sync", "u32", "s32", "b32"])
    target, value, mask = e.operands(3)
    e.write(target, _collective(e, e.choice(_REDUCTIONS), mask, e.word(value, e.type()))[0])


def _elect(e: Emitter) -> None:
    targets, mask = e.operands(2)
    lane = e.constant("lane")
    leader, _ = _collective(e, Collective.MIN, mask, lane)
    elected = e.builder.icmp_unsigned("==", leader, e.resize(lane, 32))
    for target, each in zip(destinations(targets), (leader, elected), strict=True):
        e.write(target, each)


def _active_mask(e: Emitter) -> None:
    e.write(e.operands(1)[0], e.service(services.active_mask, e.site()))


def _barrier(e: Emitter) -> None:
    modifiers = e.instruction.modifiers
    if modifiers == ("warp", "sync"):
        _collective(e, Collective.SYNC, e.operands(1)[0])
        return
    e.allow(["cta", "sync", "arrive", "red", "aligned", "u32", "pred"], _TALLIES)
    vote = I1(0)
    if "red" in modifiers:
        target, number, *count, predicate = e.operands(3, 4)
        vote = e.read(predicate, "pred")
    else:
        number, *count = e.operands(1, 2)
    kind = Collective.BARRIER_ARRIVE if "arrive" in modifiers else Collective.BARRIER_WAIT
    threads = e.word(count[0]) if count else 0
    tally = e.service(services.barrier, e.site(), kind, e.word(number), threads, e.resize(vote, 64))
    if "red" in modifiers:
        e.write(target, e.choice(_TALLIES)(e.builder, *e.split(tally, 2)))


def _sleep(e: Emitter) -> None:
    e.service(services.sleep, e.site(), e.word(e.operands(1)[0]))


HANDLERS: dict[str, Handler] = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_mask,
    "bar": _barrier,
    "barrier": _barrier,
    "nanosleep": _sleep,
}
