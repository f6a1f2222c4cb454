"""A graph in compressed sparse rows, with its edges in a file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MAX_VERTICES = 2**31
NEIGHBOUR_BYTES = 4


@dataclass(frozen=True, eq=False)
class Csr:
    """Vertex `v` has edges to the elements `offsets[v]` up to `offsets[v + 1]` of `neighbours`.

    Vertices are numbered from 0 with no gaps. `ids` holds what the user calls each of them, in
    rising order, and is None where that is the number itself.
    """

    offsets: NDArray[np.int64]
    neighbours: Path  # a .npy file of uint32
    ids: NDArray[np.uint64] | None
    undirected: bool = False
    note: str = ""  # what the user should know about how the file was read

    @property
    def vertices(self) -> int:
        return len(self.offsets) - 1

    @property
    def edges(self) -> int:
        """The stored edges. An undirected edge is stored once from each end."""
        return int(self.offsets[-1])

    @property
    def edge_bytes(self) -> int:
        return self.edges * NEIGHBOUR_BYTES

    def id_of(self, vertex: int) -> int:
        return vertex if self.ids is None else int(self.ids[vertex])

    def vertex_of(self, id_: int) -> int:
        """The vertex that the user calls `id_`. ValueError if there is none."""
        lowest, highest = self.id_of(0), self.id_of(self.vertices - 1)
        if lowest <= id_ <= highest:
            # Without the cast, NumPy would compare large ids as floats.
            vertex = id_ if self.ids is None else int(self.ids.searchsorted(np.uint64(id_)))
            if self.id_of(vertex) == id_:
                return vertex
        gaps = ", with gaps" if highest - lowest >= self.vertices else ""
        raise ValueError(
            f"the graph has no vertex {id_}: its ids run from {lowest} to {highest}{gaps}"
        )

    def first_with_edges(self) -> int:
        """The lowest vertex that has an out-edge, or 0 if none has."""
        return int(self.offsets.searchsorted(0, side="right")) - 1 if self.edges else 0
