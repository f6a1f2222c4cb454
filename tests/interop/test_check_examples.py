import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from foreign import marked_in, with_this_package

EXAMPLES = Path(__file__).parents[2] / "examples"
KERNELS = {
    "numba": {"reverse_blocks", "histogram"},
    "cupy": {"reverse_blocks", "count_above<float>"},
    "triton": {"add", "softmax", "matmul", "split_k"},
}


@pytest.mark.parametrize("racy", [False, True], ids=["correct", "racy"])
@pytest.mark.parametrize(
    "library", ["numba", "cupy", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_the_command_checks_an_unchanged_script(dev, library, racy, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"it needs {library}")
    if dev.name == "cpu" and library == "cupy":
        pytest.skip("it needs a GPU")
    script, saved = EXAMPLES / f"check_{library}.py", tmp_path / "report.json"
    options = ["--device", dev.name, "--strict", "--json", saved]
    words = ["check", script, *options, *["--", "--racy"] * racy]
    done = subprocess.run(
        [sys.executable, "-m", "warpstore", *words],
        env=with_this_package(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    report = json.loads(saved.read_text())
    outcome = done.returncode, report["complete"], report["launches"]
    assert outcome == (int(racy), True, len(KERNELS[library])), done.stderr
    accesses = [each for race in report["findings"] for each in race["accesses"]]
    found = {(each["file"], each["line"]) for each in accesses}
    assert found == (marked_in(script) if racy else set()), done.stderr
    assert all(each["source"].endswith("RACE") for each in accesses)
    assert {race["kernel"] for race in report["findings"]} == (KERNELS[library] if racy else set())
