"""The configuration of a launch, as a program gives it."""

import struct
from typing import NamedTuple

from warpstore.backends.protocol import Dim3
from warpstore.checker.programs.calls import require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.clusters import UNSET

_FLAT = struct.Struct("<9II2Q")  # a FlatConfig, in standin/launching.cpp


class LaunchConfig(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int
    stream: int
    cooperative: bool
    cluster: Dim3 = UNSET

    @classmethod
    def read(cls, channel: Channel, address: int) -> "LaunchConfig":
        require(address)
        *sizes, cooperative, shared, stream = _FLAT.unpack(channel.read(address, _FLAT.size))
        grid, block, cluster = ((sizes[at], sizes[at + 1], sizes[at + 2]) for at in (0, 3, 6))
        return cls(grid, block, shared, stream, bool(cooperative), cluster)
