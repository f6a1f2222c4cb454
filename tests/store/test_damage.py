"""Each kind of damage, and the files of each version of the format."""

import os
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from stores import GET, PUT, create, fill, flip, items, noise, play, reopen, stored

import warpstore as ws
from warpstore.io.datafile import DataFile
from warpstore.log.wal import Change, WriteAheadLog
from warpstore.store.format import Partition


@pytest.fixture
def wanted(store):
    """Key k is in slot k. Two segments are full, and the third is the tail."""
    return fill(store, range(600))


def rewrite(path, partition, edit):
    """With the log's own checksums right."""
    file = DataFile(path / "log")
    file.add_writer()
    log = WriteAheadLog(file)
    log.commit({partition: Change(edit(log.replay()[partition].tobytes()), replaces=True)})
    file.close()


def test_a_damaged_row_is_an_error_wherever_it_is_read_until_it_is_replaced(store, path, wanted):
    flip(path / "rows", 70 * 64 + 63)
    for call in (
        lambda: store.get([1, 70, 999]),
        store.range,
        lambda: store.add_at([70], noise(store, 1)),
        lambda: play(store, GET, [70])[0].numpy(),
    ):
        with pytest.raises(ws.CorruptionError, match="row of the key 70 does not") as caught:
            call()
        assert caught.value.offset == 70 * 64
    wanted |= fill(store, [70], seed=1)
    assert items(store) == wanted


@pytest.mark.parametrize("most_fused", [0, 9])
def test_out_is_not_left_with_a_damaged_row(store, path, dev, wanted, monkeypatch, most_fused):
    monkeypatch.setattr("warpstore.store.reader.MOST_FUSED", most_fused)
    flip(path / "rows", 70 * 64)
    play(store, PUT, [900])
    out = dev.asarray(noise(store, 2))
    with pytest.raises(ws.CorruptionError, match="key 70"):
        store.get([1, 70], out=out)
    assert out.numpy().tobytes() == wanted[1] + bytes(64)
    store.commit()  # the error has not cost the staged write
    assert len(store) == 601


def test_a_kernel_is_not_given_a_damaged_row(store, path, dev, wanted):
    flip(path / "rows", 0)
    rows, found = play(store, GET, [0])
    with pytest.raises(ws.CorruptionError):
        dev.synchronize()
    assert not rows.numpy().any()
    assert not found.numpy().any()


def test_damage_is_still_seen_after_the_row_has_been_moved(store, path, wanted):
    flip(path / "rows", 70 * 64)
    store.erase(np.arange(1, 600, 2))
    store.compact()
    with pytest.raises(ws.CorruptionError, match="key 70") as caught:
        store.range()
    assert caught.value.offset != 70 * 64


def test_a_write_that_the_disk_lost_does_not_bring_the_old_row_back(store, path, dev, wanted):
    old = (path / "rows").read_bytes()
    store.erase(np.arange(600))
    store.compact()
    fill(store, range(600), seed=1)
    store.close()
    (path / "rows").write_bytes(old)
    with reopen(path, dev) as again, pytest.raises(ws.CorruptionError):
        again.get([5])


def test_keys_that_are_damaged_while_open_are_rebuilt_from_the_index(store, path, wanted):
    flip(path / "keys", 5)
    store.erase(np.arange(1, 600, 2))
    store.compact()
    store.close()
    assert stored(path)[0] == {key: wanted[key] for key in range(0, 600, 2)}


def words(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def appended(partition, data):
    return lambda path: rewrite(path, partition, lambda old: old + data)


def twice(old):
    return old[:12] * 2 + old[24:]


DAMAGE = {
    "a key": (lambda path: flip(path / "keys", 4096 + 12), "'keys' at byte 4096: a block"),
    "the log": (lambda path: flip(path / "log", 16500), "log.* is damaged"),
    "short rows": (lambda path: os.truncate(path / "rows", 599 * 64), "'rows'.*cut short"),
    "short keys": (lambda path: os.truncate(path / "keys", 4096), "'keys'.*cut short"),
    "short log": (lambda path: os.truncate(path / "log", 16384), "cut short"),
    **{
        f"no {name}": (lambda path, name=name: (path / name).unlink(), f"'{name}'.*missing")
        for name in ("log", "keys", "rows")
    },
    "a key twice": (lambda path: rewrite(path, Partition.TAIL, twice), "twice|checksum"),
    "a short tail": (lambda path: rewrite(path, Partition.TAIL, lambda old: old[:12]), "no sense"),
    "half a record": (appended(Partition.CHANGES, words(0, 0, 9)), "no sense"),
    "half a word": (appended(Partition.CHANGES, b"\0"), "no sense"),
    "born alive": (appended(Partition.CHANGES, words(0, 1, 0, 7, 1)), "no sense"),
    "born far off": (appended(Partition.CHANGES, words(0, 1, 0, 700, 2**32 - 1)), "no sense"),
    "dead twice": (appended(Partition.CHANGES, words(0, 0, 2, 7, 7)), "no sense"),
    "no such block": (appended(Partition.CHANGES, words(1, 0, 0, 3, 0)), "no sense"),
    "a snapshot": (appended(Partition.SNAPSHOT, bytes(5)), "no sense"),
    "a tag": (appended(Partition.HEAD, b"?"), "no sense"),
    "no head": (lambda path: rewrite(path, Partition.HEAD, lambda old: b""), "no sense"),
    "odd segments": (
        lambda path: rewrite(path, 0, lambda old: old[:12] + words(255) + old[16:]),
        "description makes no sense",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_that_opening_finds(store, path, dev, wanted, kind):
    store.close()
    harm, message = DAMAGE[kind]
    harm(path)
    before = {each.name: each.read_bytes() for each in path.iterdir()}
    for call in (lambda: reopen(path, dev), lambda: stored(path)):
        with pytest.raises(ws.CorruptionError, match=message):
            call()
    assert before == {name: (path / name).read_bytes() for name in before}


def test_a_file_that_is_cut_short_while_open(store, path, wanted):
    os.truncate(path / "rows", 4096)
    with pytest.raises(ws.StorageError, match="cut short while open"):
        store.get([500])


def test_a_newer_format_is_refused_by_name(store, path, dev):
    store.close()
    rewrite(path, Partition.DESCRIPTION, lambda old: old[:8] + words(2) + bytes(9))
    (path / "rows").unlink()
    with pytest.raises(ws.FormatError, match=r"format version 2.*upgrade warpstore"):
        reopen(path, dev)


def version_1_contents():
    """Rows of 40 uint16. There is a snapshot with changes after it, full segments and a tail."""
    keys = [2**64 - 1, *(key for key in range(700) if key % 5)]
    return {key: np.full(40, key % 1000 + (key < 100), "<u2").tobytes() for key in keys}


@pytest.mark.parametrize("name", ["closed", "crashed", "witnessed"])
def test_a_store_of_version_1_opens(dev, path, tmp_path, name):
    for each in Path(__file__).parent.glob("version1*.tar.xz"):
        with tarfile.open(each) as archive:
            archive.extractall(tmp_path, filter="data")
    shutil.move(tmp_path / name, path)
    with reopen(path, dev) as store:
        assert (store.dtype, store.shape, store.tag) == (np.dtype("uint16"), (40,), "step 3")
        wanted = version_1_contents()
        assert items(store) == wanted
        wanted |= fill(store, range(690, 999))
    assert stored(path)[0] == wanted


def test_the_checksum_is_crc32c_of_the_key_and_the_row(dev, path):
    """The standard's check value is that of the nine digits, which here are a key and a byte."""
    from warpstore.io import checksum

    digits = np.frombuffer(b"123456789abcd", "uint8")
    assert checksum.crc32c(digits.ctypes.data, 9) == 0xE3069283
    with create(path, dev, (5,), "uint8") as store:
        store.put(digits[:8].view("uint64"), digits[None, 8:])
        (entry,) = store._state.version().manifest.tail.entries()
    assert entry["sum"] == checksum.crc32c(digits.ctypes.data, 13)
