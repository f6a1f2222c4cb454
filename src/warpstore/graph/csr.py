"""A graph in compressed sparse row (CSR) form, with its edges in a file."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import CapacityError
from warpstore.graph.flatfile import FlatFile
from warpstore.sizes import format_size, host_memory_bytes

MAX_VERTICES = 2**31
UNWEIGHTED_ADVICE = "set the weights option to 'none' (--weights none) to count each edge as 1"


class Remarks(NamedTuple):
    """Notes for the user on how a graph was read."""

    note: str = ""
    weights: str = ""  # where the weights came from
    weights_problem: str = ""  # why the file's weights were dropped
    columns: str = ""  # which columns held the endpoints


@dataclass(frozen=True, eq=False)
class Csr:
    """A graph in which vertex `v` has the neighbours `neighbours[offsets[v] : offsets[v + 1]]`.

    Vertices are numbered from 0 with no gaps. `ids` holds the user's id for each, in ascending
    order, and is None if each id equals the vertex's number.
    """

    offsets: NDArray[np.int64]
    neighbours: FlatFile  # of uint32 or uint64
    ids: NDArray[np.uint64] | None
    undirected: bool = False
    weights: FlatFile | None = None  # none is negative or NaN
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def vertices(self) -> int:
        return len(self.offsets) - 1

    @property
    def edges(self) -> int:
        """The number of stored edges. An undirected edge is stored once in each direction."""
        return int(self.offsets[-1])

    @property
    def files(self) -> list[FlatFile]:
        return [self.neighbours, self.weights] if self.weights else [self.neighbours]

    def without_weights(self, problem: str) -> Self:
        remarks = self.remarks._replace(weights="", weights_problem=problem)
        return replace(self, weights=None, remarks=remarks)

    def id_of(self, vertex: int) -> int:
        return vertex if self.ids is None else int(self.ids[vertex])

    def vertex_of(self, id_: int) -> int:
        """Return the number of the vertex with the id `id_`. Raise ValueError if there is none."""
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
        """Return the lowest vertex that has an out-edge, or 0 if none has."""
        return int(self.offsets.searchsorted(0, side="right")) - 1 if self.edges else 0


def require_memory(vertices: int) -> None:
    """Raise CapacityError if the offsets and ids alone would not fit in the host's memory."""
    needed = 16 * vertices
    installed = host_memory_bytes()
    if needed > installed:
        raise CapacityError(
            f"{vertices:,} vertices need {format_size(needed)} of memory, "
            f"and this machine has {format_size(installed)}"
        )
