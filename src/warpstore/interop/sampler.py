"""The order of a loader's samples. sampler.cu computes the permutation."""

import hashlib
import struct
from typing import NamedTuple

import numpy as np

from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for


class Order(NamedTuple):
    """The settings that all ranks share. Rank r gets positions r, r + world_size, ..."""

    samples: int
    batch_size: int
    window: int | None
    stride: int
    shuffle: bool
    seed: int
    drop_last: bool
    world_size: int

    @property
    def samples_per_rank(self) -> int:
        count = self.samples // self.world_size
        return count - count % self.batch_size if self.drop_last else count

    @property
    def batches(self) -> int:
        return -(-self.samples_per_rank // self.batch_size)

    def part(self, queue: Queue, epoch: int, rank: int, which: range) -> Buffer:
        """Return the indices of the samples at the positions `which` of a rank's shard."""
        digest = hashlib.sha256(struct.pack("<2Q", self.seed, epoch)).digest()
        key = int.from_bytes(digest[:8], "little")
        first = which.start * self.world_size + rank
        numbers = queue.empty(len(which), np.uint64)
        launch = queue.prepare("interop/sampler.order", blocks_for(len(which)), BLOCK_THREADS)
        launch((numbers, len(which), first, self.world_size, self.samples, key, self.shuffle))
        return numbers
