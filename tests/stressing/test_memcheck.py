from pathlib import Path

import pytest

from stress.memcheck import runner
from stress.memcheck.sanitizer import Sanitizer

# In the sanitizer's place. It runs nothing, and what it does depends on the file's name.
STAND_IN = """#!/bin/sh
case "$*" in
  *canary*) echo "$CANARY"; exit 99;;
  *clean.py*) echo "========= ERROR SUMMARY: 0 errors";;
  *bad.py*) echo "..========= Invalid __global__ read"; echo "========= ERROR SUMMARY: 7 errors";;
  *failing.py*) exit 1;;
  *hanging.py*) sleep 60;;
esac
"""


@pytest.mark.parametrize("canary", ["========= Invalid __global__ write of size 4 bytes", ""])
def test_only_a_clean_run_of_a_working_tool_passes(tmp_path, monkeypatch, capsys, canary):
    (tool := tmp_path / "tool").write_text(STAND_IN)
    tool.chmod(0o755)
    monkeypatch.setenv("CANARY", canary)
    wrong = ["bad.py", "failing.py", "hanging.py"] if canary else []
    files = {name: [f"{name}::test"] for name in ["clean.py", *wrong]}
    failed = runner.run(Sanitizer(str(tool), 2), files, "", 4)
    assert sorted(failed) == (wrong or ["the canary"])
    assert ("MEMCHECK ERRORS: 7" in capsys.readouterr().out) == bool(wrong)


@pytest.mark.slow
def test_tests_that_are_marked_or_start_children_or_need_no_device_are_left_out(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    files = runner.collect(["tests/log/test_failures.py", "tests/log/test_kills.py"], "")
    chosen = " ".join(files["tests/log/test_failures.py"])
    assert "::test_short_and_interrupted_writes" in chosen
    assert "::test_a_slow_sync" not in chosen
    assert "::test_a_kernel_that_dies" not in chosen
    assert "tests/log/test_kills.py" not in files
