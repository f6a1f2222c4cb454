import json
import re
from pathlib import Path

from racing import access, finding

from warpstore.checker import report_json
from warpstore.checker.analysis.program import Program
from warpstore.checker.findings import FIXES, Frame
from warpstore.checker.report import Report, results_of
from warpstore.compiler.cuda_cpp import compile_source


def report_of(*findings, gaps=()):
    report = Report()
    results_of(report).launches = 2
    for each in findings:
        results_of(report).add(each)
    for gap in gaps:
        results_of(report).add_gap(gap)
    return report


def test_the_text():
    frames = Frame("lib.h", 90, "*p = v;"), Frame("a.cu", 3, "put(p);"), Frame("a.cu", 9, "f();")
    inlined = access(3, "a.cu", source="\tput(p);", frames=frames)
    race = finding(accesses=(inlined, access(4, "a.cu", op="read")), count=1200, seed=7)
    assert str(report_of(race, gaps=["a bound was hit"])).splitlines() == [
        "error: unsynchronized in global memory, kernel k",
        "  out, byte 8, seen 1,200 times, first with seed 7",
        "  write at a.cu:3 by block (1, 0, 0), thread (2, 3, 0)",
        "      put(p);",
        "    inside lib.h:90  *p = v;",
        "    inlined at a.cu:9  f();",
        "  read at a.cu:4 by block (1, 0, 0), thread (2, 3, 0)",
        "      x = 1;",
        f"  fix: {FIXES['unsynchronized']}",
        "",
        "incomplete: a bound was hit",
        "1 error in 2 launches; the check is incomplete",
    ]


def test_memory_with_no_name_and_a_barrier_on_a_gpu():
    unnamed = finding(1, 1, buffer=None, offset=0x7F00, seed=None)
    barrier = finding(buffer=None, offset=None, seed=None, severity="warning")
    lines = str(report_of(unnamed, barrier)).splitlines()
    assert {"  address 0x7f00, seen 1 time", "  seen 1 time"} < set(lines)
    assert lines[-1] == "1 error and 1 warning in 2 launches"


def test_the_users_text_cannot_steer_a_terminal():
    odd = "é\x1b[2J\r\n\x9b\u202e\udcff"
    place = access(1, odd, source=odd + ";", frames=(Frame(odd, 2, odd + ";"),))
    report = report_of(finding(accesses=(place, place), kernel=odd, buffer=odd), gaps=[odd])
    lines = str(report).split("\n")
    assert len(lines) == 12
    assert all(line.isprintable() for line in lines)
    assert "é\\x1b[2J" in lines[0]
    assert json.loads(report_json.render(report).encode("ascii"))["gaps"] == [odd]


def test_the_json():
    document = json.loads(report_json.render(report_of(finding(1, 1))))
    place = {"file": "/project/a.cu", "line": 1, "source": "x = 1;"}
    one = place | {"op": "write", "block": [1, 0, 0], "thread": [2, 3, 0], "frames": [place]}
    race = {"kind": "unsynchronized", "severity": "error", "space": "global", "count": 1}
    race |= {"kernel": "k", "buffer": "out", "offset": 8, "seed": 0, "accesses": [one, one]}
    race |= {"pid": None, "process": None, "advice": None}
    assert document == {
        "version": 1,
        "complete": True,
        "launches": 2,
        "suppressed": 0,
        "gaps": [],
        "findings": [race | {"fix": FIXES["unsynchronized"]}],
    }


def test_a_library_function_with_several_callers_names_none_of_them():
    source = """#include <warpstore.cuh>
    __global__ void k(ws::Array<const int> x, int* out) { out[0] = x[0]; out[1] = x.pin(1)[1]; }"""
    program = Program(compile_source(source, "k", 90, [], {}, []))
    owners = program.flow.owners
    filling = [
        n for n in program.nodes.values() if re.search("copy_each.*IntoSlot", owners[n].name)
    ]
    files = {Path(frame.file).name for node in filling for frame in program.origins.frames(node)}
    assert "copy.cuh" in files
    assert not files & {"page_fault.cuh", "prefetch.cuh"}
