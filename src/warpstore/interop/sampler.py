"""Which samples a loader's batches hold. The permutation is sampler.cu."""

import hashlib
import struct
from typing import NamedTuple

import numpy as np

from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for


class Order(NamedTuple):
    """What all ranks agree on. Rank r has places r, r + world_size, ... of an epoch's order."""

    samples: int
    batch_size: int
    window: int | None
    stride: int
    shuffle: bool
    seed: int
    drop_last: bool
    world_size: int

    @property
    def share(self) -> int:
        """The samples of an epoch on each rank."""
        share = self.samples // self.world_size
        return share - share % self.batch_size if self.drop_last else share

    @property
    def batches(self) -> int:
        return -(-self.share // self.batch_size)

    def part(self, queue: Queue, epoch: int, rank: int, which: range) -> Buffer:
        """The numbers of the samples that come at `which` in a rank's share."""
        digest = hashlib.sha256(struct.pack("<2Q", self.seed, epoch)).digest()
        key = int.from_bytes(digest[:8], "little")
        first = which.start * self.world_size + rank
        numbers = queue.empty(len(which), np.uint64)
        launch = queue.prepare("interop/sampler.order", blocks_for(len(which)), BLOCK_THREADS)
        launch((numbers, len(which), first, self.world_size, self.samples, key, self.shuffle))
        return numbers
