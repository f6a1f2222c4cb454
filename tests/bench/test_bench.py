"""The benchmarks, at a size that says nothing of speed."""

import json
import sys

import numpy as np
import pytest
from logs import Call, Script

import warpstore as ws
from warpstore.bench import (
    cache_overhead,
    checker_workloads,
    logs,
    reports,
    rows,
    sanitizer,
    skiplists,
    startup,
    stores,
    suite,
    timing,
)
from warpstore.cli import main


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(timing, "TRIALS", 1)
    monkeypatch.setattr(cache_overhead, "_IDLE_SECONDS", 0.01)
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(suite, name, suite.Workload(1 << 20, 12, 256, 2048, 128))
    monkeypatch.setattr(checker_workloads, "ON_GPU", checker_workloads.TINY)
    monkeypatch.setattr(sanitizer, "find_program", lambda gpu: None)


def run(*arguments):
    with pytest.raises(SystemExit) as done:
        main(["bench", *map(str, arguments)])
    return done.value.code


@pytest.mark.slow
def test_every_benchmark_runs_and_is_saved(dev, tmp_path, capsys):
    pytest.importorskip("torch"), pytest.importorskip("rocksdict"), pytest.importorskip("lmdb")
    assert run("--device", dev.name, "--json", tmp_path / "figures.json") == 0
    printed = capsys.readouterr().out
    saved = json.loads((tmp_path / "figures.json").read_text())["benchmarks"]
    assert [each["name"] for each in saved] == [
        "calls",
        "feed",
        "array",
        "graph",
        "disk",
        "log",
        "skiplist",
        "store",
        "jit",
        "loader",
        "cpu",
        "check",
        "start",
    ]
    assert "pages of 4 KiB" in printed
    for figure in (figure for each in saved for figure in each["figures"]):
        assert figure["work"] in printed
        assert figure["value"] >= 0
    assert [each.name for each in tmp_path.iterdir()] == ["figures.json"]


@pytest.mark.slow
def test_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    assert run("cpu", "--plot", tmp_path / "chart.svg") == 0
    assert all(work in (tmp_path / "chart.svg").read_text() for work in ("saxpy", "fp16 matmul"))


def test_a_wrong_result_stops_the_benchmark(dev, path):
    rows.write_file(path, 1 << 16, 512)
    damaged = np.load(path, mmap_mode="r+")
    damaged[77, 5] += 1
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        with pytest.raises(ws.Error, match="wrong result: 1 words"):
            rows.rate(dev, lambda _, at, out: lambda: x.take(at, out=out), 128, 128, 512)


@pytest.mark.parametrize("shared", [False, True])
def test_a_wrong_word_in_a_log_stops_the_benchmark(dev, path, shared):
    run = logs._Run(dev, path, 32, 64, 16)
    check = run.compare if shared else run.audit
    with run.create(shared=shared) as log:
        run.append(log)
        check(log)
        Script([[Call.DROP], [Call.APPEND]], 4).start(log)
        with pytest.raises(ws.Error, match="wrong result"):
            check(log)


def test_the_mix_and_its_share_a_thread_are_options(cpu, capsys):
    assert run("skiplist", "--device", "cpu", "--mix", "5/5/90", "--ops-per-thread", 3) == 0
    printed = capsys.readouterr().out
    assert "mix 5/5/90, 1,000 keys, 3 a thread" in printed
    assert "20/20/60" not in printed


def test_a_wrong_value_in_a_skip_list_stops_the_benchmark(cpu):
    load = skiplists._Workload(cpu, "uint64", 100)
    index = load.empty_list()
    index.insert(load.on_device, load.values)
    load.check_contents(index, load.keys, load.order)
    index.assign(load.keys[7], 8)
    with pytest.raises(ws.Error, match="wrong result: the values"):
        load.check_contents(index, load.keys, load.order)


def test_a_wrong_batch_stops_the_benchmark(dev, tmp_path):
    torch = pytest.importorskip("torch")
    from warpstore.bench import loaders

    task = loaders._Task(dev, tmp_path, 16)
    task.plan(torch.arange(16))
    task.epoch(task.resident)
    batches = list(task.resident())
    batches[3][0][1, 500] += 1
    with pytest.raises(ws.Error, match="wrong result: a batch"):
        task.compare(batches)
    with pytest.raises(ws.Error, match="wrong result: the weights"):
        task.epoch(lambda: batches)


def test_a_stale_row_in_a_store_stops_the_benchmark(cpu, tmp_path):
    load = stores._Load(cpu, tmp_path, 32, 64)
    load.fill(1)
    with load.open() as store:
        load.get(store, load.batches[0])
        with pytest.raises(ws.Error, match="wrong result: a key"):
            load.get(store, load.batches[1])
        load.versions[1] += 1
        with pytest.raises(ws.Error, match="wrong result: a row"):
            load.get(store, load.batches[0])


def test_a_wrong_row_or_a_failure_in_a_new_process_stops_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    script = "rows = memoryview(b'rows')"
    assert startup._trial(script, b"rows", tmp_path) > 0
    with pytest.raises(ws.Error, match="wrong result: the rows"):
        startup._trial(script, b"rowz", tmp_path)
    with pytest.raises(ws.Error, match="a new process failed: no context"):
        startup._trial("raise SystemExit('no context')", b"", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["arrays"],
            "try calls, feed, array, graph, disk, log, skiplist, store, jit, loader, cpu, check, ",
        ),
        (["--mix", "50/50/50"], "three percentages"),
        (["--mix", "all"], "three percentages"),
        (["--ops-per-thread", "0"], "at least one"),
        (["--json", "/no/such/x"], "cannot write"),
        (["--plot", "x.txt"], ".png"),
        (["--json", "x.svg", "--plot", "x.svg"], "cannot both"),
    ],
)
def test_a_mistake_is_caught_before_anything_is_measured(arguments, message, capsys):
    assert run(*arguments) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    ("package", "arguments"),
    [("rocksdict", ["store"]), ("torch", ["loader"]), ("matplotlib", ["--plot", "x.svg"])],
)
def test_a_missing_package_is_named_before_anything_is_measured(
    package, arguments, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, package, None)
    assert run("cpu", *arguments) == 2
    captured = capsys.readouterr()
    assert f"needs {package}, which comes with the 'bench' extra" in captured.err
    assert not captured.out


def test_the_figures_so_far_are_saved_when_a_benchmark_fails(monkeypatch, tmp_path, capsys):
    figure = timing.Figure("work", "GB/s", 1, "peer", 2, bar=1 / 1.2)
    monkeypatch.setitem(suite.BENCHMARKS, "cpu", lambda _: [figure])
    monkeypatch.setitem(suite.BENCHMARKS, "log", lambda _: timing.require(False, "a sum"))
    assert run("cpu", "log", "--json", tmp_path / "figures.json") == 2
    assert "bar 0.833 x MISSED" in capsys.readouterr().out
    assert reports.read_json(tmp_path / "figures.json") == [("cpu", "one core", [figure])]
