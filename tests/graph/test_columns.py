"""Files from other tools give the right graph, or an error whose advice works."""

import io

import networkx as nx
import numpy as np
import pytest

from warpstore import graph
from warpstore.errors import FormatError

EDGES = [(10, 20), (10, 30), (20, 30)]
NUMBERED = "1,10,20,1.5\n2,10,30,9\n3,20,30,2\n"
PLAIN = "10,20,1.5\n10,30,9\n20,30,2\n"
REVERSED = "20,10,1.5\n30,10,9\n30,20,2\n"


def spaced(rows):
    return rows.replace(",", " ")


def savetxt(rows, **options):
    np.savetxt(file := io.StringIO(), rows, **options)
    return file.getvalue()


def written(write, peer):
    write(peer, file := io.BytesIO())
    return file.getvalue()


CLEAR = {
    "link ids": "link_id,node1,node2,length\n" + NUMBERED,
    "feature ids": "fid,u,v,length\n" + NUMBERED,
    "ids of any name": "trip,start_station_id,end_station_id,distance\n" + NUMBERED,
    "a commented header": "# id,source,target,weight\n" + NUMBERED,
    "a commented header between blanks": spaced("# fid,u,v,length\n" + NUMBERED),
    "a column called #": "#,from,to,weight\n" + NUMBERED,
    "a reversed comment": spaced("# target source weight\n# made today\n" + REVERSED),
    "a comment that names only the ends": spaced("# columns: to from\n" + REVERSED),
    "a comment with spaces in names": spaced("# To Node From Node\n" + REVERSED),
    "a sentence": spaced("# distance from A to B\n# weights in km\n" + PLAIN),
    "titles with numbers": "2024 survey, part 2\nTrips from A to B\nfrom,to,cost\n" + PLAIN,
    "savetxt": savetxt([[20, 10, 1.5], [30, 10, 9], [30, 20, 2]], header="dst src weight"),
    "pandas with an index": ",source,target,weight\n" + NUMBERED,
    "pandas, saved twice": "Unnamed: 0,user,friend,weight\n" + NUMBERED,
    "write.csv": '"","from","to","weight"\n"1",10,20,1.5\n"2",10,30,9\n"3",20,30,2\n',
    "coordinates": "row,col,value\n" + PLAIN,
    "neo4j": ":END_ID(City),:START_ID(City),length:float\n" + REVERSED,
    "gmns": "link_id,from_node_id,to_node_id,directed,length\n"
    "1,10,20,true,1.5\n2,10,30,true,9\n3,20,30,true,2\n",
    "osmnx": "u,v,key,osmid,oneway,length\n"
    "10,20,0,7,False,1.5\n10,30,0,8,True,9\n20,30,0,9,True,2\n",
    "tntp": "<NUMBER OF NODES> 3\n<NUMBER OF LINKS> 3\n<END OF METADATA>\n\n"
    "~\tinit_node\tterm_node\tcapacity\tlength\t;\n"
    "\t10\t20\t7\t1.5\t;\n\t10\t30\t7\t9\t;\n\t20\t30\t7\t2\t;\n",
}


@pytest.mark.parametrize("form", CLEAR)
def test_a_clear_file_needs_no_option(read, edges_of, form):
    csr = read(CLEAR[form], weights="auto")
    assert (edges_of(csr), csr.weights.read().tolist()) == (EDGES, [1.5, 9, 2])


@pytest.mark.parametrize(
    "content",
    [
        "0 1\n",
        "0,1\n1,2\n2,0\n",
        "0\t1\n0\t2\n",
        "0 1\n5 6\n",
        "1 2\n2 1\n",
        "0 1 2\n1 3 5\n",
        "0 1 5\n1 2 3\n2 3 7\n",
        "1 2 1\n2 3 1\n3 1 1\n",
        "1 2 5\n2 3 1\n3 1 2\n",
        "1 3 2\n2 3 5\n3 4 1\n",
        "1 2 5\n3 4 7\n",
        "1 2 5\n2 3 7\n",
        "1,2,0.5\n2,9,1\n3,7,2\n",
        "# FromNodeId\tToNodeId\n0\t1\n7\t8\n8\t9\n",
    ],
)
def test_an_ordinary_list_needs_no_option(read, edges_of, content):
    rows = [line.replace(",", " ").split() for line in content.splitlines() if line[0] != "#"]
    assert edges_of(read(content)) == [(int(row[0]), int(row[1])) for row in rows]


def test_random_lists_need_no_option(read):
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows = rng.integers(0, 30, (rng.integers(10, 60), rng.integers(2, 4)))
        rows = np.unique(rows, axis=0) if rng.random() < 0.5 else rows
        assert read(savetxt(rows, fmt="%d")).edges == len(rows)


UNCLEAR = {
    "unknown names": ("trip,pickup,dropoff,km\n" + NUMBERED, 1, {"columns": ("pickup", "dropoff")}),
    "an id and two others": ("id,x,y,weight\n" + NUMBERED, 1, {"columns": ("X", "Y")}),
    "only a target": ("target,x,weight\n" + REVERSED, 1, {"columns": ("x", "target")}),
    "a reversed pair": ("node2,node1,weight\n" + REVERSED, 1, {"columns": ("node1", "node2")}),
    "names twice": ("n,node,node,km\n" + NUMBERED, 1, {"columns": (2, 3)}),
    "a commented header": (spaced("# id x y km\n" + NUMBERED), 1, {"columns": ("x", "y")}),
    "two id spaces": (":START_ID(A),:END_ID(B),w\n" + PLAIN, 1, {"columns": (1, 2)}),
    "r's default names": ('"","V1","V2","V3"\n' + NUMBERED, 1, {"columns": ("V1", "V2")}),
    "write.table": (spaced('"from" "to" "weight"\n' + NUMBERED), 2, {"columns": (2, 3)}),
    "no index under its name": (",u,v,weight\n" + PLAIN, 2, {"columns": (1, 2)}),
    "pandas": ("0,1,2\n" + PLAIN, 1, {"header": True}),
    "pandas between blanks": (spaced("0,1,2\n" + PLAIN), 1, {"header": True}),
    "pandas with two columns": ("0,1\n10,20\n10,30\n20,30\n", 1, {"header": True}),
    "pandas with an index": (",0,1,2\n" + NUMBERED, 1, {"columns": ("0", "1")}),
    "an index and no header": ("0,10,20\n1,10,30\n2,20,30\n", 1, {"columns": (2, 3)}),
    "an index, weights and no header": (NUMBERED, 1, {"columns": (2, 3, 4)}),
    "counts": ("# n m\n30 3\n10 20\n10 30\n20 30\n", 2, {"header": True}),
    "counts over weights": (spaced("30 3\n" + PLAIN), 2, {"header": True}),
    "a size line": (spaced("30 30 3\n" + PLAIN), 1, {"header": True}),
    "a number in a comment": (spaced("# 2024\n" + PLAIN), 1, {"columns": (1, 2)}),
}


@pytest.mark.parametrize("form", UNCLEAR)
def test_a_refusal_names_the_line_and_an_option_that_resolves_it(read, edges_of, form):
    content, line, options = UNCLEAR[form]
    with pytest.raises(FormatError, match=f"line {line}: .*--columns") as raised:
        read(content)
    assert f"--{next(iter(options))}" in str(raised.value)
    assert edges_of(read(content, **options)) == EDGES


@pytest.mark.parametrize(
    "content", ["0,1,2\n10,20,3\n", "0,1\n1,2\n0,1\n", "0 1 2\n1 2 0.5\n2 3 4.0\n", "9 1\n2 3\n"]
)
def test_positions_say_that_the_first_row_is_an_edge(read, content):
    with pytest.raises(FormatError, match="to read it as an edge"):
        read(content)
    assert read(content, columns=(1, 2)).edges == content.count("\n")


RING = nx.cycle_graph(5, nx.DiGraph)
LATTICE = nx.DiGraph((n, (n + step) % 50) for n in range(50) for step in (1, 2))
NO_EDGE_LISTS = {
    "edge_index": savetxt([[10, 20, 30, 40, 50], [20, 30, 40, 50, 60]]),
    "edge_index of three": "10 20 30\n20 30 40\n",
    "edge_index under names": savetxt([[1, 2, 3, 4], [2, 3, 4, 1]], header="source target"),
    "a matrix": savetxt(nx.to_numpy_array(RING)),
    "a large matrix": savetxt(nx.to_numpy_array(LATTICE), fmt="%d", delimiter=","),
    "a matrix of three": "0 5 2\n5 0 7\n2 7 0\n",
    "a matrix with fractions": "0 1 0.5\n1 0 2.5\n0 0 0\n",
    "a matrix with names": ",a,b,c\n0,0,1,0\n1,0,0,1\n2,1,0,0\n",
    "a matrix from pandas": ",0,1,2\n0,0,1,0\n1,0,0,1\n2,1,0,0\n",
    "adjlist": written(nx.write_adjlist, LATTICE),
    "adjlist with no comments": "\n".join(nx.generate_adjlist(LATTICE)),
    "adjlist of a triangle": "10 20 30\n20 10 30\n30 10 20\n",
    "ragged adjlist": "\n".join(nx.generate_adjlist(nx.karate_club_graph())),
    "adjlist under a header": "node,neighbour1,neighbour2\n1,2,3\n2,3,1\n",
    "multiline adjlist": written(nx.write_multiline_adjlist, RING),
    "lgl": "# 1\n2 5\n3 7\n# 2\n3 1\n",
    "metis": "% a ring\n4 4\n2 4\n1 3\n2 4\n3 1\n",
    "metis with a format": "4 6 0\n2 3 4\n1 3 4\n1 2 4\n1 2 3\n",
    "metis with weights": "2 1 1\n2 7\n1 7\n",
    "counts over a cut list": "12 90\n" + "".join(f"{n} {n + 1}\n" for n in range(11)),
}


@pytest.mark.parametrize("form", NO_EDGE_LISTS)
def test_a_file_that_is_not_an_edge_list_is_refused(read, form):
    with pytest.raises(FormatError, match=r"line \d+: .*--columns"):
        read(NO_EDGE_LISTS[form])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS"),
        ("c roads\np sp 2 1\na 1 2 5\n", "DIMACS"),
        (written(nx.write_pajek, RING), "Pajek"),
        ("*Edges\n1 2\n", "Pajek"),
        ("AdjacencyGraph\n2\n1\n0\n1\n1\n", "Ligra"),
        (written(nx.write_gml, RING), "GML"),
        (written(nx.write_graphml, RING), "GraphML"),
        ("graph g {\n1 -- 2\n}\n", "DOT"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_other_formats_are_refused_by_name(read, content, name):
    with pytest.raises(FormatError, match=name):
        read(content)


@pytest.mark.parametrize(
    "top",
    [
        "# Nodes: 3 Edges: {}\n",
        "% asym posweighted\n% {} 3 3\n",
        "<NUMBER OF LINKS> {}\nfrom to weight\n",
    ],
)
def test_fewer_edges_than_the_file_counts(read, top):
    assert read(top.format(3) + spaced(PLAIN)).edges == 3
    with pytest.raises(FormatError, match=r"counts 4 edges, .* after 3, so it is cut short"):
        read(top.format(4) + spaced(PLAIN))


def test_columns_from_python(dev, tmp_path):
    (path := tmp_path / "trips.csv").write_text("trip,a,z,minutes\n" + NUMBERED)
    graph.convert(path, tmp_path / "trips", columns=np.array([2, 3, 4]))
    with graph.load(path, columns=("a", "z", "minutes")) as loaded:
        for each in (loaded, tmp_path / "trips"):
            vertices, distances = graph.sssp(each, device=dev)
            assert (vertices.tolist(), distances.tolist()) == ([10, 20, 30], [0, 1.5, 3.5])


@pytest.mark.parametrize(
    ("content", "columns", "error", "problem"),
    [
        ("a,b,c\n" + PLAIN, ("a", "x"), FormatError, "'x', and its columns are 'a', 'b', 'c'"),
        ("# a b c\n1 2 3\n", ("a", "x"), FormatError, "'x', and its columns are 'a', 'b', 'c'"),
        ("a,b,c\n" + PLAIN, (1, 4), FormatError, "column 4, and its columns are 'a', 'b', 'c'"),
        ("a,a,c\n" + PLAIN, ("a", "c"), FormatError, "'a' does not name one column"),
        ("a,b,c\n" + PLAIN, ("a", "A"), FormatError, "'a' does not name one column"),
        ("a b\n1 10 20\n", ("a", "b"), FormatError, "Give their positions"),
        (PLAIN, ("a", "b"), FormatError, "no header has 'a', 'b', and its first row is '10'"),
        (PLAIN, (0, 1), ValueError, "count from 1"),
        (PLAIN, (1, 1), ValueError, "must differ"),
        (PLAIN, ("a",), ValueError, "two or three"),
        (PLAIN, "ab", TypeError, "is a tuple"),
        (PLAIN, ("a", 2), TypeError, "all names or all positions"),
        ("%%MatrixMarket matrix coordinate pattern general\n1 1 0\n", (1, 2), ValueError, "list"),
    ],
)
def test_wrong_columns(read, content, columns, error, problem):
    with pytest.raises(error, match=problem):
        read(content, columns=columns)


def test_only_an_edge_list_has_columns():
    with pytest.raises(ValueError, match="for an edge list, and rmat:3 is not one"):
        graph.load("rmat:3", columns=(2, 1))
