import csv
import io
import random

import numpy as np
import pytest

from warpstore.errors import CapacityError, FormatError
from warpstore.graph import text, vertex_ids

EDGES = [(1, 20), (20, 300), (300, 1)]

FORMS = {
    "spaces": "1 20\n20 300\n300 1\n",
    "padded, mixed blanks": "  1   20 \n20\t300\n\t300 \t1\t\n",
    "no final newline": "1 20\n20 300\n300 1",
    "blank lines": "\n\n1 20\n \n\n20 300\n300 1\n\n",
    "comments": '# a\n% b\n// c\n1 20 # d\n  # e, "f\n20 300\n300 1 % g\n#',
    "snap": "# Directed graph\n# FromNodeId\tToNodeId\n1\t20\n20\t300\n300\t1\n",
    "konect": "% asym posweighted\n% 3 3 3\n1 20  0.5\n20 300  1e-3\n300 1  -2\n",
    "networkx": "1 20 {}\n20 300 {'weight': 2, 'kind': 'a b'}\n300 1 {}\n",
    "commas": "1,20\n20, 300\n300 ,1\n",
    "semicolons, decimal commas": "1;20;0,5\n20;300;1\n300;1;2,25\n",
    "bars": "1|20\n20|300\n300|1\n",
    "trailing separators": "1,20,\n20,300\n300,1,,\n,,\n",
    "tabs with labels and gaps": "1\t20\t7 Elm St\t1\n20\t300\t\t2\n300\t1\tx\t3\n",
    "quoted": '"1","20","a,""b"""\n"20", "300" ,""\n300,1,5" nail\n',
    "header": "a,b\n1,20\n20,300\n300,1\n",
    "header between blanks": "from to\n1 20\n20 300\n300 1\n",
    "header with spaces in names": "From Node\tTo Node\n1\t20\n20\t300\n300\t1\n",
    "header and short rows": "u,v,weight\n1,20\n20,300,4\n300,1,\n",
    "header in another order": "Target,Weight,Source\n20,9,1\n300,9,20\n1,9,300\n",
    "header after labels": "name,src_id,dst_id\nx y,1,20\n,20,300\nz,300,1\n",
    "header after attributes": "weight,u,v\n9,1,20\n9,20,300\n9,300,1\n",
    "header with an interval": "u,v,start,end\n1,20,5,6\n20,300,5,6\n300,1,5,6\n",
    "header wider than the rows": "to from weight\n20 1\n300 20\n1 300\n",
    "neo4j": ":END_ID,:START_ID\n20,1\n300,20\n1,300\n",
    "pandas index": ",u,v\n0,1,20\n1,20,300\n2,300,1\n",
    "titles": "My graph\n\nExported today\nu,v\n1,20\n20,300\n300,1\n",
    "excel's separator hint": "sep=;\nsource;target\n1;20\n20;300\n300;1\n",
    "a spreadsheet's title and no header": "Roads,\n,\n1,20\n20,300\n300,1\n",
    "a separator hint and no header": "sep=;\n1;20\n20;300\n300;1\n",
    "floats": "1.0,20.0\n2.000000000000000000e+01,3e+02\n+300,001\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, edges_of, form):
    assert edges_of(read(FORMS[form])) == EDGES


@pytest.mark.parametrize(
    ("content", "line", "problem"),
    [
        ("1 2\n\n# c\n3\n", 4, "expected 2 columns separated by blanks, found 1"),
        ("1\n2\n", 1, "expected 2 columns"),
        ("1 2 3 4\n2 3\n", 2, "expected 4 columns"),  # an adjacency list
        ("3 3 2\n1 2\n2 3\n", 2, "expected 3 columns"),  # a line of counts
        ("1 2\n3 45 6\n", 2, "expected 2 columns"),  # two lines run together
        ("1,2\n3 4\n", 2, "separated by ','"),
        ('"from" "to"\n"1" 5 6\n', 2, "expected 2 columns"),  # R's row names
        ("a,b\n1,2,3\n", 2, "expected 2 columns"),
        ("1 2\n3 x\n", 2, "'x' is not a vertex id"),
        ("1 x\n3 4\n", 1, "'x' is not a vertex id"),
        ("1x 2y\n3 4\n", 1, "'1x' is not a vertex id"),
        ("1 2\n-3 4\n", 2, "'-3' is not a vertex id"),
        ("1 2.5\n", 1, "'2.5' is not a vertex id"),
        ("1 0x1F\n", 1, "'0x1F' is not a vertex id"),
        ("1 2e\n", 1, "'2e' is not a vertex id"),
        ("1,234\t5,678\n", 1, "is not a vertex id"),
        ("a,b\n1,2\na,b\n", 3, "'a' is not a vertex id"),
        ("ann bob\nbob cy\n", 2, "'bob' is not a vertex id"),
        ("ann bob\nbob cy\n1 2\n", 2, "expected an edge"),
        ("1,2\n,4\n", 2, "column 1 has no vertex id"),
        ("1\t2\t9\n3\t\t9\n", 2, "column 2 has no vertex id"),
        ("1,2\n#N/A,4\n", 2, "spreadsheet's error"),
        ("#REF!,4\n1,2\n", 1, "spreadsheet's error"),
        ('1,"2,000"\n', 1, "rounded or grouped"),
        ("id,from,to\n1,10,20\n2,20,30\nTotal,30,50\n,,\n", 4, "the sum of those above"),
        ("1;2.000\n", 1, "rounded or grouped"),
        ("1,1.23E+11\n", 1, "rounded or grouped"),
        ("1,9007199254740993.0\n", 1, "rounded or grouped"),
        ("1,1e400\n", 1, "rounded or grouped"),
        (f"1 {2**64}\n", 1, f"not between 0 and {2**64 - 1}"),
        (f"1 {'9' * 5000}\n", 1, "not between"),
        ('1,2,"a\nb"\n', 1, "quoted field"),
        ('"1"2,3\n', 1, "quoted field"),
        ("1 2\n3 \x1b[2J\n", 2, "'\\x1b[2J'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(read, tmp_path, content, line, problem):
    with pytest.raises(FormatError) as raised:
        read(content)
    assert str(raised.value).startswith(f"{tmp_path / 'graph.txt'}, line {line}: ")
    assert problem in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["graph.txt"]


@pytest.mark.parametrize("content", ["", "\n \n", "# only this", "source,target\n", ",,\n"])
def test_a_file_with_no_edges_is_refused(read, content):
    with pytest.raises(FormatError, match="holds no edges"):
        read(content)


def test_large_ids_stay_exact(read, edges_of):
    ids = [0, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
    edges = list(zip(ids, reversed(ids), strict=True))
    csr = read("".join(f"{a} {b}\n" for a, b in edges))
    assert edges_of(csr) == edges
    assert [csr.vertex_of(id_) for id_ in ids] == list(range(len(ids)))
    for absent in (-1, 1, 2**63 + 1, 2**64):
        with pytest.raises(ValueError, match=f"no vertex {absent}"):
            csr.vertex_of(absent)


@pytest.mark.parametrize("opening", ["% sym unweighted", "# Undirected graph: a.txt"])
def test_a_file_may_say_that_it_is_undirected(read, edges_of, opening):
    csr = read(f"{opening}\n1 2\n2 2\n")
    assert csr.undirected
    assert edges_of(csr) == [(1, 2), (2, 1), (2, 2)]


def test_the_sides_of_a_bipartite_graph_stay_apart(read, edges_of):
    csr = read("% bip unweighted\n1 1\n5 1\n5 2\n")
    assert edges_of(csr) == [(1, 6), (5, 6), (5, 7), (6, 1), (6, 5), (7, 5)]
    assert "5 is added" in csr.remarks.note


def test_the_limit_on_vertices(read, monkeypatch):
    monkeypatch.setattr(vertex_ids, "MAX_VERTICES", 3)
    assert read("1 2\n2 3\n").vertices == 3
    with pytest.raises(CapacityError, match="at most 3 vertices"):
        read("1 2\n3 4\n")


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_csv_module_writes_reads_back(read, edges_of, monkeypatch, seed):
    monkeypatch.setattr(text, "MAX_LINE", 200)  # many chunks, and a table that has to grow
    rng = random.Random(seed)
    ids = [rng.getrandbits(rng.choice([4, 20, 64])) for _ in range(100)]
    edges = [(rng.choice(ids), rng.choice(ids)) for _ in range(rng.randint(1, 300))]
    extra = rng.randint(0, 2)
    file = io.StringIO()
    writer = csv.writer(
        file,
        delimiter=rng.choice(",;|\t"),
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    )
    if rng.random() < 0.5:
        writer.writerow(["u", "v", "colour", "size"][: 2 + extra])
    for edge in edges:
        writer.writerow(
            [*edge, *("é" + "".join(rng.choices('a1 ,;#"', k=4)) for _ in range(extra))]
        )

    csr = read(file.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "latin-1"])))

    assert edges_of(csr) == sorted(edges, key=lambda edge: edge[0])
    assert csr.ids.tolist() == np.unique(np.array(edges, np.uint64)).tolist()


def test_a_damaged_file_is_refused_or_read_but_never_crashes(read):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(400):
        content = bytearray(rng.choice(list(FORMS.values())).encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 2)] = [rng.choice(b'\n\r\t ,;"#/.e+-09\xff\x0c')]
        try:
            outcomes.add(read(bytes(content)).edges > 0)
        except FormatError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
