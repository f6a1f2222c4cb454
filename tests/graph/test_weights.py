import numpy as np
import pytest

from warpstore.graph import build, text

BANNER = "%%MatrixMarket matrix coordinate "

WEIGHTED = {
    "snap": "1 2 0.5\n2 3 2\n",
    "konect with times": "% asym posweighted\n1 2  .5 1999\n2 3  2. 2001\n",
    "exponents and signs": "1,2,5E-1\n2,3,+2\n",
    "quoted": '1,2,"0.5"\n2,3," 2"\n',
    "decimal commas": "1;2;0,5\n2;3;2\n",
    "a header in another order": "Weight,Target,Source\n0.5,2,1\n2,3,2\n",
    "weight before cost": "u,v,cost,weight\n1,2,9,0.5\n2,3,9,2\n",
    "a known name": "u v rating distance\n1 2 9 0.5\n2 3 9 2\n",
    "a name with a unit": "u,v,Length (m),lanes\n1,2,0.5,9\n2,3,2,9\n",
    "after a word between blanks": "source target label weight\n1 2 a 0.5\n2 3 b 2\n",
    "decimal commas between tabs": "1\t2\t0,5\n2\t3\t2\n",
    "before a label": "1,2,0.5,a\n2,3,2,b\n",
    "networkx": "1 2 {'a': 1, 'weight': 0.5}\n2 3 {'weight': np.float64(2.0)}\n",
    "matrix market": BANNER + "real general\n3 3 2\n1 2 5e-1\n2 3 2\n",
}
UNWEIGHTED = {
    "two columns": "1 2\n2 3\n",
    "trailing separators": "1,2,\n2,3,\n",
    "only a time": "u,v,timestamp\n1,2,9\n2,3,9\n",
    "only words": "u,v,colour\n1,2,red\n2,3,blue\n",
    "a time named in a comment": "# from to timestamp\n1 2 9\n2 3 9\n",
    "konect says so": "% asym unweighted\n1 2 1 1999\n2 3 1 2001\n",
    "a pattern with values": BANNER + "pattern general\n3 3 1\n1 2 7\n",
}


@pytest.mark.parametrize("form", WEIGHTED)
def test_forms(read, form):
    assert read(WEIGHTED[form], weights="auto").weights.read().tolist() == [0.5, 2]


@pytest.mark.parametrize("form", UNWEIGHTED)
def test_forms_with_no_weights(read, form):
    csr = read(UNWEIGHTED[form], weights="auto")
    assert (csr.weights, csr.remarks.weights_problem) == (None, "")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("1 2 1\n\n2 3 -1e-9\n", "line 3: the weight '-1e-9' is negative"),
        ("1 2 1\n2 3 nan\n", "line 2: the weight 'nan' is not a number"),
        ("1 2 knows\n2 3 1\n", "line 1: the weight 'knows' is not a number"),
        ("1 2 1\n2 3 1_0\n", "'1_0' is not a number"),
        ("1 2 1\n2 3 1.2.3\n", "'1.2.3' is not a number"),
        ("1 2 1e0\n2 3 1-2\n", "line 2: the weight '1-2' is not a number"),
        ("1 2 1\n2 3 .\n", "'.' is not a number"),
        ("1;2;1\n2;3;1.23,5\n", "'1.23,5' is not a number"),
        ("u,v,weight\n1,2,1\n2,3\n", "line 3: this edge has no weight"),
        ("u,v,weight\n1,2,\n2,3,1\n", "line 2: this edge has no weight"),
        (BANNER + "complex general\n3 3 2\n1 2 1 0\n2 3 1 0\n", "complex numbers"),
        (BANNER + "real skew-symmetric\n3 3 2\n1 2 1\n2 3 1\n", "half of its weights"),
    ],
)
def test_bad_weights_are_named_and_the_edges_kept(read, edges_of, content, problem):
    csr = read(content, weights="auto")
    assert csr.weights is None
    assert problem in csr.remarks.weights_problem
    assert {(1, 2), (2, 3)} <= set(edges_of(csr))


def rows_with(separator, weights):
    rows = [("source", "target", "weight"), *(("1", "2", weight) for weight in weights.split("/"))]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("separator", "weights", "values"),
    [
        (";", "1,234/900", [1.234, 900]),
        (";", "1,200/2,5/900", [1.2, 2.5, 900]),
        (";", "1.200/0.125", [1.2, 0.125]),
        (";", "1.234,5/1.000.000/1 200/1\u202f200,5/1'200.5", [1234.5, 1e6, 1200, 1200.5, 1200.5]),
        ("\t", "1.200/2.000", [1.2, 2]),
        ("\t", "1.234/2", [1.234, 2]),
        (",", '1.200/2/"1,234.5"', [1.2, 2, 1234.5]),
    ],
)
def test_an_unambiguous_decimal_mark(read, separator, weights, values):
    assert read(rows_with(separator, weights), weights="auto").weights.read().tolist() == values


@pytest.mark.parametrize(
    ("separator", "weights", "mark", "values"),
    [
        (";", "1.200/2,5/900", "comma", [1200, 2.5, 900]),
        (";", "1.234/900", "comma", [1234, 900]),
        (";", "1.234/900", "point", [1.234, 900]),
        (";", "1,200/900", "point", [1200, 900]),
        (";", "1,234/0.5", "point", [1234, 0.5]),
        ("\t", "1.200/900", "comma", [1200, 900]),
        ("\t", "1.234/1.234,5", "comma", [1234, 1234.5]),
        (",", '"1,234"/2', "point", [1234, 2]),
        (",", '"1,234"/2', "comma", [1.234, 2]),
    ],
)
def test_a_mark_that_may_separate_thousands(read, separator, weights, mark, values):
    content = rows_with(separator, weights)
    problem = read(content, weights="auto").remarks.weights_problem
    assert "line 2: " in problem
    assert f"--weights decimal-{mark}" in problem
    assert read(content, weights=f"decimal-{mark}").weights.read().tolist() == values


def test_a_mark_is_judged_by_the_whole_file(read):
    content = rows_with("\t", "/".join(["7"] * 99 + ["1.234"] + ["7"] * 99 + ["2,5"]))
    assert "line 101: the weight '1.234'" in read(content, weights="auto").remarks.weights_problem
    problem = read(content, weights="decimal-point").remarks.weights_problem
    assert "line 201: the weight '2,5' is not a number" in problem


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("u,v,km\n1,2,5\n1,3,7\n", [5, 7]),
        ("u,v,time\n1,2,5\n1,3,7\n", [5, 7]),
        ("u,v,cost,length\n1,2,5,1\n1,3,7,1\n", [5, 7]),
        ("1 2 0.5 0.1\n1 3 7 0.1\n", [0.5, 7]),
        ("1 2 1082040961\n1 3 1082155839\n", [1082040961, 1082155839]),
        ("1 2 1082040961000\n1 3 1082155839000\n", [1082040961000, 1082155839000]),
        ("1,2,20240131\n1,3,20240201\n", [20240131, 20240201]),
        ("1,2,1999\n1,3,2024\n", [1999, 2024]),
    ],
)
def test_an_ambiguous_weight_column_must_be_named(read, content, values):
    csr = read(content, weights="auto")
    assert csr.weights is None
    assert "line 1: " in csr.remarks.weights_problem
    assert "--columns 1,2,3" in csr.remarks.weights_problem
    assert read(content, weights="auto", columns=(1, 2, 3)).weights.read().tolist() == values
    csr = read(content, weights="auto", columns=(1, 2))
    assert (csr.weights, csr.remarks.weights_problem) == (None, "")


def test_an_empty_named_column_does_not_default_to_one(read):
    csr = read("u,v,km\n1,2,\n", weights="auto", columns=("u", "v", "km"))
    assert "line 2: this edge has no weight" in csr.remarks.weights_problem


@pytest.mark.parametrize("undirected", [False, True])
def test_each_weight_is_exact_and_stays_with_its_edge(read, edges_of, monkeypatch, undirected):
    monkeypatch.setattr(text, "MAX_LINE", 500)
    monkeypatch.setattr(build, "BLOCK_EDGES", 64)
    rng = np.random.default_rng(0)
    spelled = [f"{rng.random() * 10 ** rng.integers(6):.{rng.integers(20)}f}" for _ in range(2000)]
    rows = [(*rng.integers(300, size=2).tolist(), w) for w in [*spelled, "inf", "0", "1e-320"]]
    content = "".join(f"{a} {b} {w}\n" for a, b, w in rows)

    csr = read(content, weights="auto", undirected=undirected)

    rows += [(b, a, w) for a, b, w in rows if undirected and a != b]
    found = zip(edges_of(csr), csr.weights.read().tolist(), strict=True)
    assert sorted(found) == sorted(((a, b), float(w)) for a, b, w in rows)
