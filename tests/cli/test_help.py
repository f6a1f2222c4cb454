import re

import pytest


def test_help_imports_nothing_heavy(start):
    process = start("graph", "bfs", "--help", python=["-X", "importtime"])
    out, imports = process.communicate()
    assert process.returncode == 0
    assert "--undirected" in out
    assert not re.findall(r"\| +(numba|llvmlite|scipy|cuda\.core|torch)$", imports, re.MULTILINE)


@pytest.mark.parametrize("arguments", [["nope"], ["graph", "bfs"], ["doctor", "--nope"]])
def test_bad_usage_is_status_2(run, arguments):
    status, _, err = run(*arguments)
    assert status == 2
    assert "Usage: warpstore" in err
