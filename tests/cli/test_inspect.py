import re
import threading

import numpy as np
import pytest
import stores
from logs import Call, Script, append

import warpstore as ws
from warpstore.log import inspection, writer


def rows(outcome):
    assert (outcome.status, outcome.err) == (0, "")
    return dict(re.split("  +", line, maxsplit=1) for line in outcome.out.splitlines())


@pytest.fixture
def log(dev, tmp_path):
    with ws.Log.create(tmp_path / "x.log", partitions=3, kind="shared", device=dev) as log:
        append(log, [1200, 0, 5])
        yield log


def test_a_log_is_described_open_or_closed_and_left_as_it_is(run, log, tmp_path):
    path = tmp_path / "x.log"
    for state in ("still open", "closed cleanly"):
        before = path.read_bytes(), path.stat().st_mtime_ns
        found = rows(run("inspect", path))
        assert state in found["state"]
        assert found["contents"] == "1,205 bytes, at most 1,200 in one partition"
        assert (found["kind"], found["partitions"]) == ("shared", "3, 2 of them in use")
        assert (path.read_bytes(), path.stat().st_mtime_ns) == before
        log.close()


def test_it_needs_no_device(start, log, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cuda:99")
    process = start("inspect", "x.log", "--device", "cuda:99")
    assert "intact" in process.communicate()[0]


def test_a_busy_writer_is_not_taken_for_damage(run, dev, monkeypatch):
    monkeypatch.setattr(writer, "SLACK", 1 << 15)
    with ws.Log.create("busy.log", partitions=1, device=dev) as log:
        script = Script(np.tile([[Call.APPEND], [Call.APPEND], [Call.POP]], (500, 1)), 4)
        thread = threading.Thread(target=lambda: script.start(log).results())
        thread.start()
        statuses = {run("inspect", "busy.log").status}
        while thread.is_alive():
            statuses.add(run("inspect", "busy.log").status)
    assert statuses - {2} == {0}


def test_an_error_that_repeats_between_commits_is_not_damage(run, log, monkeypatch):
    replay, errors = inspection.Replay.run, [ws.CorruptionError("a torn read")] * 2

    def disturbed(self):
        if errors:
            append(log, 8)
            raise errors.pop()
        replay(self)

    monkeypatch.setattr(inspection.Replay, "run", disturbed)
    assert "intact" in rows(run("inspect", "x.log"))["state"]
    assert not errors


def test_damage_is_status_1(run, log, tmp_path):
    log.close()
    np.save("x.npy", np.zeros(100))
    for name, cause in (("x.log", "at byte 13000"), ("x.npy", "cut short")):
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(data[:13000] if name == "x.log" else data[:-1])
        status, out, _ = run("inspect", name)
        assert (status, "damaged" in out, cause in out) == (1, True, True)
    (tmp_path / "x.npy").write_bytes(b"")
    assert run("inspect", "x.npy")[:2] == (1, "state  damaged\ncause  'x.npy' is empty\n")


def test_array_files_are_described(run, dev, tmp_path):
    np.save("x.npy", np.zeros((3, 4), "float32"))
    found = rows(run("inspect", "x.npy"))
    assert (found["shape"], found["dtype"]) == ("(3, 4)", "float32")
    with ws.Cache("32KiB", device=dev) as cache:
        cache.create(["a", "b"], 10, "int8", layout="stripe")
    assert rows(run("inspect", "b"))["format"] == "stripe 2 of 2"
    header = b'{"embed.weight": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}'
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    assert rows(run("inspect", "model"))["tensors"] == "1: 'embed.weight'"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("none", "No such file"),
        (".", "not a warpstore store"),
        ("notes", "is not a log"),
        ("f.npy", "Fortran"),
    ],
)
def test_what_cannot_be_inspected_is_status_2(run, tmp_path, name, message):
    (tmp_path / "notes").write_text("some words")
    np.save("f.npy", np.zeros((2, 2), order="F"))
    status, out, err = run("inspect", name)
    assert (status, out) == (2, "")
    assert message in err


def test_a_store_is_verified_with_no_device_once_it_is_closed(run, dev, tmp_path, monkeypatch):
    with stores.create(path := tmp_path / "store", dev) as store:
        with store.batch(tag="a\nb"):
            stores.fill(store, range(1200))
        busy = run("inspect", path)
        assert (busy.status, "open for writing" in busy.err) == (2, True)
    monkeypatch.setenv("WARPSTORE_DEVICE", "cuda:99")
    found = rows(run("inspect", path))
    assert (found["keys"], found["tag"]) == ("1,200", r"'a\nb'")
    assert (found["rows"], found["state"]) == (
        "(16,) of uint32, 64 bytes each",
        "intact; closed cleanly",
    )
    with (path / "rows").open("r+b") as file:
        file.seek(7 * 64)
        file.write(bytes(65))
    damaged = run("inspect", path)
    assert damaged.status == 1
    assert "2 of 1,200 rows fail their checksums, first that of the key 7" in damaged.out


def test_a_killed_store_whose_log_is_cut_or_older_is_damaged(run, dev, tmp_path):
    with stores.create(path := tmp_path / "store", dev) as store:
        stores.fill(store, [1])
        older = (path / "log").read_bytes()
        stores.fill(store, [2])
        killed = (path / "log").read_bytes()
    last_commit = (path / "log").stat().st_size - 4096
    for image, status in ((killed, 0), (killed[:last_commit], 1), (older, 1)):
        (path / "log").write_bytes(image)
        assert run("inspect", path).status == status
