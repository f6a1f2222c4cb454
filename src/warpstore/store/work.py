"""The store's own kernels and scratch memory, on one stream."""

from pathlib import Path

from warpstore.skiplist import work


class Work(work.Work):
    sources = Path(__file__).parent

    def of_the_index(self) -> work.Work:
        return work.Work(self.device, self.stream)
