"""`ws.check`, mostly over a scripted engine."""

import functools
import pickle
import sys
import threading

import numpy as np
import pytest
from racing import RACY_LINE, ScriptedEngine, finding, launch
from support import run_script

import warpstore as ws
from warpstore.checker.settings import Settings
from warpstore.runtime import observer


@pytest.fixture
def engine(monkeypatch):
    yield ScriptedEngine(monkeypatch)
    assert not observer.installed


def test_a_real_race_raises_an_error_that_pickles(dev):
    with pytest.raises(ws.RaceError) as raised, ws.check() as report:
        launch(dev, "racy")
    assert raised.value.report is report
    assert (report.launches, report.complete) == (1, True)
    assert [each.line for each in report.findings[0].accesses] == [RACY_LINE] * 2
    assert "out[0] = blockIdx.x;" in str(raised.value)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.report.findings) == (str(report), report.findings)


def test_a_real_kernel_with_no_race(dev):
    with ws.check(strict=True) as report:
        assert launch(dev, "clean").numpy().tolist() == [1, 1]
    assert str(report) == "no races found in 1 launch"


def test_only_strict_raises_on_a_warning(cpu, engine):
    for _ in range(2):
        engine.queue(finding(severity="warning"))
    with ws.check() as report:
        launch(cpu, "clean")
    assert len(report.findings) == 1
    with pytest.raises(ws.RaceError, match="1 warning"), ws.check(strict=True):
        launch(cpu, "clean")


def test_findings_merge_by_their_pair_of_lines(cpu, engine):
    engine.queue(finding(5, 5, severity="warning"), finding(1, 2, severity="warning"), gaps=["a"])
    engine.queue(finding(2, 1, count=10, seed=4, kind="missing-lock"), gaps=["b", "a"])
    engine.queue(finding(1, 2, count=100, seed=5), finding(1, 1))
    engine.queue(finding(1, 2, count=1000, seed=6, severity="warning"))
    with ws.check(raises=False) as report:
        for _ in range(4):
            launch(cpu, "clean")
    merged = finding(2, 1, count=1111, seed=4, kind="missing-lock")
    assert report.findings == [merged, finding(1, 1), finding(5, 5, severity="warning")]
    assert (report.gaps, report.complete, report.launches) == (["a", "b"], False, 4)


def test_an_incomplete_check_warns_at_the_users_line(cpu, engine):
    engine.queue(gaps=["a bound was hit"])
    with pytest.warns(RuntimeWarning, match="a bound was hit") as caught, ws.check():
        launch(cpu, "clean")
    assert caught[0].filename == __file__


def test_another_exception_is_kept_with_the_findings_as_a_note(cpu, engine):
    engine.queue(finding(), error=ws.KernelError("trap"))
    with pytest.raises(ws.KernelError) as raised, ws.check(stop_at_first=True) as report:
        launch(cpu, "clean")
    assert raised.value.__notes__ == [str(report)]


def test_exiting_does_not_hide_a_race(cpu, engine):
    def program():
        with ws.check():
            launch(cpu, "clean")
            sys.exit(0)

    engine.queue(finding())
    with pytest.warns(RuntimeWarning, match="unsynchronized"), pytest.raises(SystemExit) as exit_:
        program()
    assert exit_.value.code == 1


@pytest.mark.parametrize(
    ("kernels", "gap"), [(None, "nothing was launched"), ("Racy", "no kernel that matches")]
)
def test_a_check_that_saw_no_launch_is_incomplete(cpu, engine, kernels, gap):
    with pytest.warns(RuntimeWarning, match=gap), ws.check(kernels=kernels) as report:
        kernels and launch(cpu, "racy")
    assert not report.complete


def test_a_launch_that_an_inner_check_does_not_select_goes_to_the_outer_one(cpu, engine):
    with ws.check() as outer, ws.check(kernels="clean") as inner:
        launch(cpu, "racy")
        launch(cpu, "clean")
    assert (outer.launches, inner.launches) == (1, 1)


@pytest.fixture
def fail(dev, cache, path):
    """Launches a kernel that runs to its end, and leaves an error for the next call."""
    source = "#include <warpstore.cuh>\n__global__ void k(ws::Array<const int> y) { y[9]; }"
    np.save(path, np.zeros(4, "int32"))
    return functools.partial(dev.compile(source, "k").launch, 1, 1, cache.open(path))


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_kernel_that_failed_raises_as_the_block_ends(dev, fail, on_a_thread):
    def program():
        if on_a_thread:
            (thread := threading.Thread(target=fail)).start()
            thread.join()
        else:
            fail()

    with pytest.raises(IndexError, match="index 9 is out of range"), ws.check() as report:
        program()
    assert "a kernel failed, and no call raised its error" in str(report)
    dev.synchronize()  # it is raised only once


def test_a_failure_that_the_program_handled_is_none(dev, fail):
    with ws.check() as report:
        fail()
        with pytest.raises(IndexError):
            dev.synchronize()
    assert report.complete


def test_a_check_that_does_not_raise_leaves_the_error_for_the_next_call(dev, fail):
    with ws.check(raises=False) as report:
        fail()
    assert not report.complete
    with pytest.raises(IndexError):
        dev.synchronize()


def test_a_launch_that_the_engine_cannot_take_is_a_gap(cpu, monkeypatch):
    def refuse(*arguments):
        raise ws.CapacityError("no room")

    monkeypatch.setattr("warpstore.checker.engine.checked_launch", refuse)
    with ws.check(raises=False) as report, pytest.raises(ws.CapacityError):
        launch(cpu, "clean")
    assert report.gaps == ["a launch of clean could not be checked: no room"]


def test_stop_at_first_raises_from_the_launch(cpu, engine):
    engine.queue(finding(severity="warning"), finding(7, 7))
    engine.queue(finding())
    with ws.check(stop_at_first=True, raises=False, suppress="a.cu:7") as report:
        launch(cpu, "clean")
        with pytest.raises(ws.RaceError) as raised:
            launch(cpu, "clean")
    assert raised.value.report is report


@pytest.mark.parametrize("kernels", ["r*", ["other", "racy"]])
def test_other_kernels_run_unchecked_and_uncounted(cpu, engine, kernels):
    with ws.check(kernels=kernels) as report:
        assert launch(cpu, "clean").numpy().all()
        launch(cpu, "racy")
    assert report.launches == 1
    assert [request.kernel.name for request, _ in engine.seen] == ["racy"]


def test_suppressed_findings_are_counted_and_do_not_raise(cpu, engine):
    with ws.check(suppress=["a.cu:2"]) as report:
        for _ in range(2):
            engine.queue(finding(1, 2), finding(2, 3))
            launch(cpu, "clean")
    assert str(report) == "no races found in 2 launches; 2 suppressed"


def test_the_engine_gets_its_settings(cpu, engine):
    with ws.check(granularity=4, locks=False, warps=False, memory="2MiB", timeout=3):
        launch(cpu, "clean")
    assert engine.seen[0][1] == Settings(4, False, False, 2 << 20, 3.0)


def test_the_innermost_check_gets_the_launches(cpu, engine):
    engine.queue(finding())
    with ws.check() as outer:
        with ws.check(raises=False) as inner:
            launch(cpu, "clean")
        launch(cpu, "clean")
    assert (inner.launches, len(inner.findings), outer.launches, outer.findings) == (1, 1, 1, [])


def test_checks_on_two_threads_keep_their_own_launches_and_hooks(cpu, engine):
    turn, reports = threading.Barrier(2, timeout=60), []

    def other():
        with ws.check() as report:
            turn.wait()
            turn.wait()
            launch(cpu, "clean")
            launch(cpu, "clean")
        reports.append(report)

    thread = threading.Thread(target=other)
    with ws.check() as first:
        thread.start()
        turn.wait()
        launch(cpu, "clean")
    turn.wait()
    thread.join()
    assert (first.launches, reports[0].launches) == (1, 2)


def test_a_thread_with_no_check_of_its_own_is_checked(cpu, engine):
    with ws.check() as report:
        thread = threading.Thread(target=launch, args=(cpu, "clean"))
        thread.start()
        thread.join()
    assert report.launches == 1


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("strict", "no", TypeError),
        ("raises", None, TypeError),
        ("locks", 0, TypeError),
        ("warps", "off", TypeError),
        ("stop_at_first", 1, TypeError),
        ("kernels", 3, TypeError),
        ("kernels", [], ValueError),
        ("suppress", [b"a.cu"], TypeError),
        ("suppress", ["a.cu:x"], ValueError),
        ("granularity", 3, ValueError),
        ("granularity", 256, ValueError),
        ("granularity", 4.0, TypeError),
        ("memory", 1000, ValueError),
        ("timeout", 0, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "1", TypeError),
    ],
)
def test_a_bad_option_is_refused_at_the_call(option, value, error):
    with pytest.raises(error, match=option):
        ws.check(**{option: value})


def test_the_engine_is_imported_only_for_a_launch(cpu):
    script = "import sys, warpstore\nwith warpstore.check(): print(*sys.modules)"
    modules = run_script(script, cpu).stdout.split()
    assert "warpstore.checker.session" in modules
    assert not {"numba", "warpstore.checker.engine"} & set(modules)
