"""The special registers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from llvmlite import ir

from warpstore.backends.cpu.runtime import services
from warpstore.backends.cpu.translate.unit import I64

if TYPE_CHECKING:
    from warpstore.backends.cpu.translate.emitter import Emitter

Reader = Callable[["Emitter"], ir.Value]

_RESERVED = re.compile(
    r"%(pm\d(_64)?|envreg\d+|(total|aggr)_smem_size|reserved_smem_offset\w+|current_graph_exec"
    r"|(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)(\.\w)?)"
)


def is_reserved(name: str) -> bool:
    """Return whether PTX defines a special register of this name, even if `REGISTERS` lacks it."""
    return bool(_RESERVED.fullmatch(name))


def _field(path: str) -> Reader:
    return lambda e: e.constant(path)


def _number(value: int) -> Reader:
    return lambda e: I64(value)


def _high_half(reader: Reader) -> Reader:
    return lambda e: e.builder.lshr(reader(e), I64(32))


def _lane_mask(shifted: int, less: int) -> Reader:
    return lambda e: e.builder.sub(e.builder.shl(I64(shifted), e.constant("lane")), I64(less))


def _clusters_along(axis: str) -> Reader:
    sizes = f"machine.grid_{axis}", f"machine.cluster_{axis}"
    return lambda e: e.builder.udiv(*map(e.constant, sizes))


def _reserved_shared(e: Emitter) -> ir.Value:
    return e.shared_address(I64(e.unit.reserved_shared.offset))


def _clock(e: Emitter) -> ir.Value:
    return e.service(services.read_clock)


def _timer(e: Emitter) -> ir.Value:
    return e.service(services.read_timer)


REGISTERS: dict[str, Reader] = {
    **{
        f"%{name}.{axis}": _field(path + axis)
        for axis in "xyz"
        for name, path in {
            "tid": "",
            "ntid": "machine.block_",
            "ctaid": "block.",
            "nctaid": "machine.grid_",
            "clusterid": "block.cluster.",
            "cluster_ctaid": "block.rank_",
            "cluster_nctaid": "machine.cluster_",
        }.items()
    },
    **{f"%nclusterid.{axis}": _clusters_along(axis) for axis in "xyz"},
    "%cluster_ctarank": _field("block.rank"),
    "%cluster_nctarank": _field("machine.cluster_blocks"),
    "%is_explicit_cluster": _field("machine.is_explicit_cluster"),
    "%laneid": _field("lane"),
    "%warpid": _field("warp.rank"),
    "%nwarpid": _number(64),
    # Every resident block has a multiprocessor to itself.
    "%smid": _field("block.index"),
    "%nsmid": _field("machine.block_capacity"),
    "%gridid": _number(1),
    "%lanemask_eq": _lane_mask(1, 0),
    "%lanemask_lt": _lane_mask(1, 1),
    "%lanemask_le": _lane_mask(2, 1),
    "%lanemask_ge": _lane_mask(-1, 0),
    "%lanemask_gt": _lane_mask(-2, 0),
    "%clock": _clock,
    "%clock64": _clock,
    "%clock_hi": _high_half(_clock),
    "%globaltimer": _timer,
    "%globaltimer_lo": _timer,
    "%globaltimer_hi": _high_half(_timer),
    "%dynamic_smem_size": _field("machine.dynamic_shared_bytes"),
    # Cooperative groups keep the scratch space of tiles wider than a warp here.
    **{f"%reserved_smem_offset_{name}": _reserved_shared for name in ("begin", "0", "1")},
    **{f"%envreg{number}": _number(0) for number in range(32)},
    # Cooperative groups read the address of the grid barrier's word from these two.
    "%envreg1": _high_half(_field("machine.grid_workspace")),
    "%envreg2": _field("machine.grid_workspace"),
}
