"""Matrix Market files. The entry in row `i` and column `j` is an edge from `i` to `j`."""

import re

import numpy as np

from warpstore.graph.csr import MAX_VERTICES, require_memory
from warpstore.graph.options import Options
from warpstore.graph.records import Edges, RecordFile, with_weights
from warpstore.graph.rows import Layout, fields, is_comment, read_rows
from warpstore.graph.scan import BLANKS
from warpstore.graph.text import Lines, TextFile, quoted
from warpstore.graph.weights import Weights

_COLUMNS = {"pattern": 2, "integer": 3, "unsigned-integer": 3, "real": 3, "double": 3, "complex": 4}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


def is_banner(comment: Lines) -> bool:
    # Some collections write it with a single %.
    return (
        re.match(r"%%\s*matrixmarket|%\s*matrixmarket\s+matrix\s", comment.text, re.I) is not None
    )


def read(
    file: TextFile, banner: Lines, size: Lines, records: RecordFile, options: Options
) -> Edges:
    """Read the entries that follow the `size` line into `records`."""
    columns, symmetry = _parse_banner(file, banner)
    vertices, entries = _parse_size(file, size)
    require_memory(vertices)
    content = (line for line in file.lines() if line.text and not is_comment(line))
    first = next(content, Lines(size.number, b"\n"))
    # Many files declare "pattern" but hold values anyway, which is harmless.
    width = max(columns, len(fields(first, BLANKS, label_from=2))) if columns == 2 else columns
    column, problem = (None, "") if options.weights == "none" else _weights(file, columns, symmetry)
    layout = Layout(BLANKS, (0, 1), (width, width), (1, vertices), entries, column)
    weights = Weights(file, layout, options, problem=problem)
    for batch in read_rows(file, [first], layout):
        records.append(with_weights((batch.ids - 1).astype(np.uint32), weights.parse(batch)))
    ids = np.arange(1, vertices + 1, dtype=np.uint64)
    return weights.describe(
        Edges(vertices, records.count, records.read, ids, symmetry != "general")
    )


def _weights(file: TextFile, columns: int, symmetry: str) -> tuple[int | None, str]:
    """Return the weight column or None, and a message if the values cannot be weights."""
    if columns == _COLUMNS["pattern"]:
        return None, ""
    if columns == _COLUMNS["complex"]:
        return None, f"{file.path} holds complex numbers, which cannot be weights"
    if symmetry == "skew-symmetric":
        return None, f"{file.path} is skew-symmetric, so half of its weights are negative"
    return 2, ""


def _parse_banner(file: TextFile, banner: Lines) -> tuple[int, str]:
    """Return the number of columns in an entry, and the symmetry."""
    words = banner.text.lstrip("%").lower().split()[1:]
    if words[:2] == ["matrix", "array"]:
        problem = "a dense 'array' matrix is not read as a graph: save it in 'coordinate' format"
        raise file.error(banner.number, problem)
    choices = (("matrix",), ("coordinate",), tuple(_COLUMNS), _SYMMETRIES)
    for position, allowed in enumerate(choices):
        if position >= len(words) or words[position] not in allowed:
            found = quoted(words[position]) if position < len(words) else "nothing"
            expected = " or ".join(map(repr, allowed))
            raise file.error(banner.number, f"the banner has {found} in place of {expected}")
    return _COLUMNS[words[2]], words[3]


def _parse_size(file: TextFile, size: Lines) -> tuple[int, int]:
    """Return the numbers of vertices and entries."""
    numbers = fields(size, BLANKS)
    if len(numbers) != 3 or not all(re.fullmatch(r"[0-9]{1,20}", n) for n in numbers):
        problem = f"expected the numbers of rows, columns and entries, found {quoted(size.text)}"
        raise file.error(size.number, problem)
    rows, columns, entries = map(int, numbers)
    if rows != columns:
        problem = f"the matrix is {rows:,} by {columns:,}, and only a square one is a graph"
        raise file.error(size.number, problem)
    if not 1 <= rows <= MAX_VERTICES:
        problem = f"a graph has from 1 to {MAX_VERTICES:,} vertices, and this one has {rows:,}"
        raise file.error(size.number, problem)
    return rows, entries
