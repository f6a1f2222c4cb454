import errno
import io
import itertools
import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from system import Trap, holdings

from warpstore.errors import CorruptionError, FormatError, StorageError, UnsupportedError
from warpstore.primitives.columns import MOST_KEYS
from warpstore.skiplist import npz
from warpstore.skiplist.key_types import KEY_DTYPES

KEYS = np.array([0, 7, 2**40, 2**64 - 1], np.uint64)
VALUES = np.array([0.5, -1, np.inf, 3], np.float32)
MANY = np.arange(40_000, dtype=np.uint64)  # so that a header is parsed before its CRC is known
ENTRY = b"PK\x01\x02"  # starts each entry of a zip directory
FLAGS, SIZE, COMMENT_LENGTH, NAME = 8, 24, 32, 46  # in an entry


@pytest.fixture
def path(folder_in_memory):
    return folder_in_memory / "list.npz"


def holds(path, keys, values):
    def exactly(array):
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    return list(map(exactly, npz.read(path))) == [exactly(keys), exactly(values)]


def refused(path, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        npz.read(path)
    assert str(path) in str(caught.value)
    return caught.value


def as_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def header_for(count):
    fields = {"descr": "<u8", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


def zip_up(path, method=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)


def patch(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def entry_of(path, name):
    data = path.read_bytes()
    return data.rindex(ENTRY, 0, data.rindex(f"{name}.npy".encode()))


@pytest.mark.parametrize("dtype", KEY_DTYPES, ids=str)
def test_maps_and_sets_come_back(path, dtype):
    for count in 0, 1, 100_000:
        keys = np.arange(2 * count).astype(dtype)[::2]
        for values in None, np.random.default_rng(count).random(count):
            npz.write(path, keys, values)
            assert holds(path, keys, values)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    "dtype", ["i4", "c8", "M8[s]", "S4", "V8", "u2,i2", [("xy", "f4", 2)], [("ключ", "u4")]]
)
def test_values_keep_their_dtype_and_bits(path, dtype):
    values = np.frombuffer(np.random.default_rng(1).bytes(32), dtype)[:4]
    npz.write(path, KEYS, values)
    assert holds(path, KEYS, values)


def test_numpy_reads_it_under_the_name_given(path):
    path = path.with_name("no suffix")
    npz.write(str(path), KEYS, VALUES)
    assert list(path.parent.iterdir()) == [path]
    with np.load(path) as file:
        found = {name: file[name].tolist() for name in file}
        assert {each.compress_type for each in file.zip.infolist()} == {zipfile.ZIP_STORED}
    assert found == {"skiplist_version": 1, "keys": KEYS.tolist(), "values": VALUES.tolist()}


def test_version_1_files_still_open():
    folder = Path(__file__).with_name("version1")
    assert holds(folder / "map.npz", KEYS, VALUES)
    assert holds(folder / "set.npz", np.array([-(2**31), -1, 0, 5, 2**31 - 1], np.int32), None)


def test_members_past_the_limit_of_plain_zip(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    npz.write(path, MANY, MANY)
    assert b"PK\x06\x06" in path.read_bytes()[-200:]
    assert holds(path, MANY, MANY)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_files_made_with_numpy(path, save):
    keys = np.array([3, -np.inf, 2], ">f8")
    values = np.array([(1, 2), (3, 4), (5, 6)], ">u2,<i2")
    save(path, values=values, keys=keys)
    assert holds(path, keys.astype("=f8"), values.astype("=u2,=i2"))
    save(path, keys=MANY, values=np.zeros_like(MANY))
    assert holds(path, MANY, np.zeros_like(MANY))


def test_a_file_that_numpy_wrote_to_a_pipe(path):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source:
        with os.fdopen(writing, "wb") as sink:
            np.savez(sink, keys=KEYS, values=VALUES)
        path.write_bytes(source.read())
    assert holds(path, KEYS, VALUES)


@pytest.mark.parametrize(
    ("keys", "values", "cause"),
    [
        (KEYS.astype("i2"), None, "keys are int16"),
        (KEYS.astype(object), None, "keys are object"),
        (KEYS.reshape(2, 2), None, r"shape \(2, 2\)"),
        (KEYS[0], None, r"shape \(\)"),
        (np.array([-np.inf, np.nan, 1], "f4"), None, "key 1 is NaN"),
        (KEYS, VALUES[:3], r"shape \(3,\), and its keys \(4,\)"),
        (KEYS, VALUES.astype("f2"), "2 bytes and not 4 or 8"),
        (KEYS, VALUES.astype(object), "Python objects"),
        (KEYS, np.zeros(4, [("inner", "O")]), "Python objects"),
    ],
)
def test_what_no_list_holds_is_neither_written_nor_read(path, keys, values, cause):
    with pytest.raises(ValueError, match=cause):
        npz.write(path, keys, values)
    assert not path.exists()
    np.savez(path, keys=keys, **({} if values is None else {"values": values}))
    refused(path, FormatError, cause)


def test_values_that_could_not_be_read_back_are_not_written(path):
    out_of_order = {"names": ["a", "b"], "formats": ["u2", "u2"], "offsets": [2, 0]}
    for dtype in out_of_order, [("small", ml_dtypes.float8_e5m2, 4)]:
        with pytest.raises(ValueError, match="cannot describe"):
            npz.write(path, KEYS, np.zeros(4, dtype))


def test_members_with_other_names(path):
    np.savez(path, keys=KEYS, vals=VALUES)
    refused(path, FormatError, "'vals'")
    np.savez(path, values=VALUES)
    refused(path, FormatError, "must hold 'keys'")


def test_a_member_twice(path):
    npz.write(path, KEYS, None)
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("keys.npy", as_npy(MANY))
    refused(path, FormatError, "same name")


def test_a_newer_version_whatever_else_it_holds(path):
    np.savez(path, skiplist_version=2, towers=KEYS)
    refused(path, UnsupportedError, "version 2")


@pytest.mark.parametrize("version", [0, 1.0, "1", [1]])
def test_a_version_that_makes_no_sense(path, version):
    np.savez(path, skiplist_version=version, keys=KEYS)
    refused(path, FormatError, "version")


def test_other_kinds_of_file(path):
    path.write_bytes(b"")
    refused(path, FormatError, "empty")
    path.write_bytes(as_npy(KEYS))
    refused(path, FormatError, "not an .npz file")
    zip_up(path, keys=b"1,2,3")
    refused(path, FormatError, "no .npy header")
    zip_up(path, zipfile.ZIP_BZIP2, keys=as_npy(KEYS))
    refused(path, UnsupportedError, "compressed")
    zip_up(path, keys=as_npy(KEYS))
    patch(path, entry_of(path, "keys") + FLAGS, b"\x01")
    refused(path, UnsupportedError, "encrypted")


def test_paths_that_are_not_files(path):
    os.mkfifo(path)
    for wrong, kind in [
        (path, UnsupportedError),
        (path.parent, IsADirectoryError),
        (path.parent / "missing" / "list", FileNotFoundError),
    ]:
        refused(wrong, kind, None)
        with pytest.raises(kind, match=wrong.name):
            npz.write(wrong, KEYS, VALUES)


def test_a_wrong_crc(path):
    npz.write(path, MANY, MANY)
    patch(path, path.stat().st_size - 1000, b"\xff")
    error = refused(path, CorruptionError, "values.*CRC")
    with zipfile.ZipFile(path) as archive:
        assert error.offset == archive.getinfo("values.npy").header_offset


@pytest.mark.parametrize(
    ("right", "wrong"), [(b"<u8", b"<i8"), (b"<u8", b"<c8"), (b"(40", b"(30"), (b"(40", b"[40")]
)
def test_a_damaged_header_is_blamed_on_the_crc(path, right, wrong):
    npz.write(path, MANY, None)
    patch(path, path.read_bytes().index(right), wrong)
    refused(path, CorruptionError, "keys.*CRC")


def test_a_file_cut_short_anywhere(path):
    npz.write(path, KEYS, VALUES)
    for size in range(path.stat().st_size - 1, 1, -1):
        os.truncate(path, size)
        refused(path, CorruptionError, "cut short")


@pytest.mark.parametrize("last", ["values", "skiplist_version"])
def test_a_directory_that_hides_a_member(path, last):
    np.savez(path, keys=KEYS, **{last: 2})
    patch(path, entry_of(path, "keys") + COMMENT_LENGTH, b"\xff")
    with np.load(path) as fooled:
        assert list(fooled) == ["keys"]
    refused(path, CorruptionError, "directory does not match")


@pytest.mark.parametrize("name", ["values", "skiplist_version"])
def test_a_directory_that_renames_a_member(path, name):
    npz.write(path, KEYS, VALUES)
    patch(path, entry_of(path, name) + NAME, b"x")
    refused(path, CorruptionError, "differ")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_claims_of_more_data_are_refused_before_memory_is_taken(path, method):
    header = header_for(2**27)
    zip_up(path, method, keys=header + bytes(8))
    tracemalloc.start()
    try:
        refused(path, FormatError, "claims 1,073,741,824 bytes, and 8 follow")
        patch(path, entry_of(path, "keys") + SIZE, struct.pack("<I", len(header) + 2**30))
        refused(path, CorruptionError, "claims more bytes")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_the_values_are_refused_before_the_keys_are_read(path, monkeypatch):
    np.savez_compressed(path, keys=MANY, values=VALUES)
    monkeypatch.delattr(npz._Archive, "array")
    refused(path, FormatError, "its values have the shape")


def test_a_length_that_is_no_number(path):
    zip_up(path, keys=header_for(True) + bytes(8))
    refused(path, FormatError, "the shape|no .npy header")


def test_a_header_that_claims_less_data(path):
    zip_up(path, keys=header_for(3) + KEYS.tobytes())
    refused(path, FormatError, "claims 24 bytes, and 32 follow")


def test_too_many_keys(path):
    zip_up(path, keys=header_for(MOST_KEYS + 1))
    refused(path, FormatError, "past the limit")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_flip_of_any_byte_changes_nothing_or_is_refused(path, compressed):
    if compressed:
        np.savez_compressed(path, keys=KEYS, values=VALUES)
    else:
        npz.write(path, KEYS, VALUES)
    rng, before, messages = np.random.default_rng(2), holdings(), []
    for position, byte in enumerate(path.read_bytes()):
        patch(path, position, bytes([byte ^ rng.integers(1, 256)]))
        try:
            assert holds(path, KEYS, VALUES), position
        except (CorruptionError, FormatError) as error:
            messages.append(str(error))
        patch(path, position, bytes([byte]))
    assert all(str(path) in message for message in messages)
    assert holdings() <= before


def test_a_failed_read_is_not_taken_for_damage(path, system, monkeypatch):
    npz.write(path, KEYS, VALUES)
    trap = Trap()
    trap.set_in("os.pread", system, None, monkeypatch)
    for number in itertools.count():
        trap.arm(number)
        try:
            npz.read(path)
        except StorageError:
            continue
        assert number
        assert not trap.sprung
        break


def test_a_power_cut_leaves_the_old_list_or_the_new(disk):
    path = disk.folder / "list"
    npz.write(path, KEYS, None)
    old = path.read_bytes()
    assert disk.contents() == {"list": old}
    disk.history.clear()
    npz.write(path, KEYS, VALUES)
    # The name must not move until the last sync of the data is over.
    assert {each["list"] for moment in disk.history for each in moment} == {old}
    assert holds(disk.crash() / "list", KEYS, VALUES)


@pytest.mark.parametrize(
    "call", ["pwrite", "fdatasync", "os.open", "os.link", "os.replace", "os.fsync"]
)
def test_any_call_that_fails_leaves_the_old_list_alone(call, system, disk, monkeypatch):
    path = disk.folder / "list"
    npz.write(path, KEYS, None)
    trap, before = Trap(), holdings()
    trap.set_in(call, system, disk, monkeypatch)
    for number in itertools.count():
        trap.arm(number)
        try:
            npz.write(path, KEYS, VALUES)
        except StorageError:
            trap.arm(None)
            assert list(disk.folder.iterdir()) == [path]
            assert holds(path, KEYS, None)
            assert holdings() <= before
        else:
            break
    assert number
    assert not trap.sprung


def test_a_full_disk(path, system):
    system.fail("pwrite", errno.ENOSPC)
    with pytest.raises(StorageError) as caught:
        npz.write(path, KEYS, VALUES)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("step", ["write", "__enter__"])
def test_ctrl_c_leaves_the_old_list_alone(path, monkeypatch, step):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    npz.write(path, KEYS, None)
    before = holdings()
    monkeypatch.setattr(zipfile._ZipWriteFile, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        npz.write(path, KEYS, VALUES)
    assert list(path.parent.iterdir()) == [path]
    assert holds(path, KEYS, None)
    assert holdings() <= before
