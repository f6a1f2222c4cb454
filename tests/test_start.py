"""What a program must not wait for as it starts. `warpstore bench start` has the times."""

import ast
from pathlib import Path

import pytest
from support import run_script, saved

import warpstore as ws

OPTIONAL = "torch cupy triton numba.cuda matplotlib typer rich"
SLOW = "cuda.core ml_dtypes scipy.linalg scipy.sparse numba.np.arraymath"
OTHER_PARTS = "graph log skiplist store checker.session jit.kernel"


def imported_among(names, script, dev, *arguments):
    done = run_script(f"import sys\n{script}\nprint(*sys.modules)", dev, *arguments)
    assert done.returncode == 0, done.stderr
    return set(names.split()) & {each.removeprefix("warpstore.") for each in done.stdout.split()}


@pytest.mark.parametrize(
    ("script", "unwanted"),
    [
        ("import warpstore", f"numpy cuda.bindings runtime {OTHER_PARTS}"),
        ("from warpstore import *", "cuda.bindings graph checker.engine"),
        ("import warpstore as ws; ws.device().zeros(1, 'f4').numpy()", f"arrays {OTHER_PARTS}"),
    ],
)
def test_what_a_start_imports(dev, script, unwanted):
    assert not imported_among(f"{unwanted} numba llvmlite scipy {SLOW} {OPTIONAL}", script, dev)


def test_a_warm_first_gather_compiles_nothing_and_imports_only_its_own_part(dev, path):
    data = saved(path, (64, 128))
    script = f"""
import warpstore as ws
with ws.Cache("1MiB") as cache:
    assert cache.open(sys.argv[1])[[9, 3]].numpy()[1, 5] == {data[3, 5]}"""
    unwanted = f"{SLOW} {OPTIONAL} {OTHER_PARTS} backends.cpu.translate"
    # The first of two runs may have to fill the caches.
    found = imported_among(unwanted, script, dev, path)
    assert not (found and imported_among(unwanted, script, dev, path))


def test_a_check_covers_other_libraries_however_it_was_reached(dev):
    script = """
import sys
from warpstore.checker.session import check
with check():
    print(type(sys.meta_path[0]).__name__)"""
    assert run_script(script, dev).stdout.split() == ["ImportWatcher"]


@pytest.mark.parametrize("package", [ws, ws.graph, ws.interop])
def test_type_checkers_see_the_names_that_programs_get(package):
    nodes = ast.walk(ast.parse(Path(package.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    homes = {each.name: node.module for node in imports for each in node.names}
    assert set(package.__all__) <= set(homes)
    if package is not ws.interop:  # which needs PyTorch
        assert all(getattr(package, name).__module__ == homes[name] for name in package.__all__)
    assert not hasattr(package, "nothing")
