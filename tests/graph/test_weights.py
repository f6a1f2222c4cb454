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
    "the one column left": ",u,v,timestamp,km\n0,1,2,9,0.5\n1,2,3,9,2\n",
    "networkx": "1 2 {'a': 1, 'weight': 0.5}\n2 3 {'weight': np.float64(2.0)}\n",
    "matrix market": BANNER + "real general\n3 3 2\n1 2 5e-1\n2 3 2\n",
}
UNWEIGHTED = {
    "two columns": "1 2\n2 3\n",
    "trailing separators": "1,2,\n2,3,\n",
    "only a time": "u,v,timestamp\n1,2,9\n2,3,9\n",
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
        ("1 2 1\n2 3 .\n", "'.' is not a number"),
        ('1,2,1\n2,3,"1,234"\n', "'1,234' is not a number"),
        ("1;2;1\n2;3;1.234,5\n", "'1.234,5' is not a number"),
        ("u,v,weight\n1,2,1\n2,3\n", "line 3: this edge has no weight"),
        ("u,v,weight\n1,2,\n2,3,1\n", "line 2: this edge has no weight"),
        ("u,v,km,toll\n1,2,1,1\n2,3,1,1\n", "name it weight"),
        (BANNER + "complex general\n3 3 2\n1 2 1 0\n2 3 1 0\n", "complex numbers"),
        (BANNER + "real skew-symmetric\n3 3 2\n1 2 1\n2 3 1\n", "half of its weights"),
    ],
)
def test_bad_weights_are_named_and_the_edges_kept(read, edges_of, content, problem):
    csr = read(content, weights="auto")
    assert csr.weights is None
    assert problem in csr.remarks.weights_problem
    assert {(1, 2), (2, 3)} <= set(edges_of(csr))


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
