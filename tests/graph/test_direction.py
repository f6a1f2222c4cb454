import pytest

from warpstore import graph
from warpstore.errors import FormatError
from warpstore.graph import text

ROWS = "1 2\n" * 60
GEPHI = "Source,Target,Type,Id,Label,timeset,Weight\n"


@pytest.mark.parametrize(
    "comment",
    [
        "# undirected graph",
        "#UNDIRECTED",
        "% Sym unweighted",
        "// This is an undirected graph.",
        "# karate club (undirected, unweighted)",
        "# Undirected network of friends",
        "% kind: undirected graph",
        "# directed: false",
        "# is_directed=0",
    ],
)
@pytest.mark.parametrize("place", ["{0}\n{1}", "# roads\n\n{0}\n# a b\n{1}", "{1}{0}\n"])
def test_a_comment_anywhere_says_undirected(read, comment, place):
    assert read(place.format(comment, ROWS)).undirected


@pytest.mark.parametrize(
    "content",
    [
        "Undirected graph\n1 2\n",
        "An undirected graph\nu,v\n1,2\n",
        "#\n" * 1500 + "# undirected\n" + "#\n" * 1500 + "1 2\n",
        GEPHI + "1,2,Undirected,0,,,1\n",
        "source target type weight\n1 2 undirected 1\n",
        "from_node_id,to_node_id,directed\n1,2,FALSE\n",
        "u,v,undirected\n1,2,1\n",
        "1,2,undirected\n",
    ],
    ids=lambda content: content[:30],
)
def test_other_ways_to_say_undirected(read, edges_of, content):
    csr = read(content, weights="auto")
    assert (csr.undirected, edges_of(csr), csr.remarks.weights_problem) == (
        True,
        [(1, 2), (2, 1)],
        "",
    )
    assert edges_of(read(content, directed=True)) == [(1, 2)]


@pytest.mark.parametrize(
    "content",
    [
        "# Directed graph (each unordered pair of nodes is saved once): a.txt\n"
        "# An email network (an edge means an exchange, undirected edges)\n1 2\n",
        "# directed\n# converted from an undirected graph\n1 2\n",
        "# undirected: no\n1 2\n",
        "% asym unweighted\n1 2\n",
        GEPHI + "1,2,Directed,0,,,1\n",
        "source,target,type\n1,2,KNOWS\n",
    ],
)
def test_directed_files(read, edges_of, content):
    assert edges_of(read(content)) == [(1, 2)]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("# not undirected\n1 2\n", 1),
        ("# originally undirected\n1 2\n", 1),
        ("# undirected: perhaps\n1 2\n", 1),
        ("# roads are bidirectional\n1 2\n", 1),
        ("# directed\n# undirected\n1 2\n", 1),
        ("1 2 # undirected\n", 1),
        (ROWS + "1 2 # undirected\n", 61),
        ("# undirected\n" + GEPHI + "1,2,Directed,0,,,1\n", 1),
        (GEPHI + "1,2,Undirected,0,,,1\n1,2,,1,,,1\n", 3),
        ("u,v,directed\n1,2,maybe\n", 2),
        ("from,to,oneway\n1,2,no\n", 2),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unclear_file_needs_an_option(read, edges_of, content, line):
    with pytest.raises(FormatError, match=f"line {line}: .*--directed or --undirected"):
        read(content)
    assert set(edges_of(read(content, directed=True))) == {(1, 2)}
    assert set(edges_of(read(content, undirected=True))) == {(1, 2), (2, 1)}


def test_components_need_no_direction(dev, tmp_path):
    (path := tmp_path / "g.txt").write_text("# originally undirected\n2 1\n")
    assert graph.cc(path, device=dev).values.tolist() == [1, 1]


def test_only_the_undirected_edges_of_a_mixed_file_go_both_ways(read, edges_of, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100)
    rows = [(n, n * 7 % 100, "Directed" if n < 70 or n % 2 else "Undirected") for n in range(100)]
    rows.append((5, 5, "Undirected"))
    csr = read(GEPHI + "".join(f"{a},{b},{kind},,,,{a}\n" for a, b, kind in rows), weights="auto")
    expected = [((a, b), a) for a, b, _ in rows]
    expected += [((b, a), a) for a, b, kind in rows if kind == "Undirected" and a != b]
    assert sorted(zip(edges_of(csr), csr.weights.read().tolist(), strict=True)) == sorted(expected)
    assert not csr.undirected


def test_invalid_uses_of_directed(read):
    with pytest.raises(ValueError, match="both directed and undirected"):
        read("1 2\n", directed=True, undirected=True)
    with pytest.raises(ValueError, match="stored as undirected"):
        read("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n", directed=True)
