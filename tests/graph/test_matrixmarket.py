import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from warpstore.errors import FormatError

PATTERN = "%%MatrixMarket matrix coordinate pattern general\n"
REAL = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        ("pattern", "general"),
        ("pattern", "symmetric"),
        ("integer", "general"),
        ("real", "symmetric"),
        ("real", "skew-symmetric"),
        ("complex", "hermitian"),
    ],
)
def test_what_scipy_writes_reads_back(read, edges_of, field, symmetry):
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 9, (30, 30)) * (rng.random((30, 30)) < 0.1)
    dense = dense.astype({"real": float, "complex": complex}.get(field, int))
    if symmetry != "general":
        dense = dense - dense.T if symmetry == "skew-symmetric" else dense + dense.T
    file = io.BytesIO()
    scipy.io.mmwrite(file, scipy.sparse.coo_array(dense), field=field, symmetry=symmetry)

    csr = read(file.getvalue())

    assert csr.ids.tolist() == list(range(1, 31))
    assert sorted(edges_of(csr)) == [tuple(edge) for edge in (np.argwhere(dense) + 1).tolist()]


@pytest.mark.parametrize(
    "content",
    [
        PATTERN + "% c\n\n3 3 2\n\n% c\n1 2\n3 1",
        PATTERN.upper() + " 3\t3\t2\r\n1\t2\r\n3\t1\r\n",
        PATTERN[1:] + "3 3 2\n1 2\n3 1\n",
        "\n% made by hand\n" + PATTERN + "3 3 2\n1 2\n3 1\n",
        PATTERN + "3 3 2\n1 2 7\n3 1 7\n",
        REAL + "3 3 2\n1 2 0.0\n3 1 nan\n",
    ],
)
def test_forms(read, edges_of, content):
    assert edges_of(read(content)) == [(1, 2), (3, 1)]


def test_a_matrix_with_no_entries_still_has_vertices(read):
    csr = read(PATTERN + "4 4 0\n")
    assert (csr.vertices, csr.edges) == (4, 0)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("%%MatrixMarket matrix array real general\n1 1\n5\n", "line 1: a dense 'array'"),
        ("%%MatrixMarket vector coordinate real general\n1 1\n", "line 1: .* 'vector'"),
        ("%%MatrixMarket matrix coordinate real upper\n1 1 0\n", "line 1: .* 'upper'"),
        ("%%MatrixMarket matrix coordinate real\n1 1 0\n", "line 1: .* nothing in place of"),
        ("3 3 1\n1 2 5\n", "line 1: a %%MatrixMarket banner must come first"),
        (PATTERN, "holds no edges"),
        (PATTERN + "1 2\n", "line 2: expected the numbers of rows, columns and entries"),
        (PATTERN + "2 3 1\n1 2\n", "line 2: the matrix is 2 by 3"),
        (PATTERN + "0 0 0\n", "line 2: a graph has from 1 to"),
        (PATTERN + f"{2**31 + 1} {2**31 + 1} 0\n", "line 2: .* to 2,147,483,648 vertices"),
        (PATTERN + "2 2 1\n0 1\n", "line 3: vertex id '0' is not between 1 and 2"),
        (PATTERN + "2 2 1\n1 3\n", "line 3: vertex id '3' is not between 1 and 2"),
        (PATTERN + "2 2 1\n", "line 2: the file ends after 0 of the 1 "),
        (PATTERN + "2 2 3\n1 2\n2 1\n", "line 4: the file ends after 2 of the 3 "),
        (PATTERN + "2 2 1\n1 2\n\n2 1\n", "line 5: there are more entries than the 1 "),
        (REAL + "20 20 2\n1 2 0.5\n2 1", "line 4: expected 3 columns"),
    ],
)
def test_a_bad_file_is_refused(read, content, problem):
    with pytest.raises(FormatError, match=problem):
        read(content, name="graph.mtx")
