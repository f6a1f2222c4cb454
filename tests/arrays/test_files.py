"""Files as people save them, and as they get damaged."""

import gzip
import os

import numpy as np
import pytest
from support import same_bytes, saved

import warpstore as ws

DATA = np.arange(12, dtype="<i4").reshape(3, 4)


@pytest.fixture
def cache(dev):
    with ws.Cache("32KiB", device=dev) as cache:
        yield cache


def with_header(path, text, version=1):
    header = text.encode() + b"\n"
    length = len(header).to_bytes(2 * min(version, 2), "little")
    path.write_bytes(b"\x93NUMPY" + bytes([version, 0]) + length + header + DATA.tobytes())
    return path


@pytest.mark.parametrize(("version", "field"), [((1, 0), "é"), ((2, 0), "a"), ((3, 0), "温度")])
def test_each_version(cache, path, version, field):
    data = DATA.view([(field, "i2"), ("rest", "u1", 2)])
    with path.open("wb") as file:
        np.lib.format.write_array(file, data, version)
    assert same_bytes(cache.open(path)[:], data)


@pytest.mark.parametrize("dtype", ["?", "f2", "c8", "M8[s]", "U3", np.dtype("u1,f8", align=True)])
def test_dtypes(cache, path, dtype):
    data = saved(path, (5, 3), dtype)
    assert same_bytes(cache.open(path)[:], np.load(path))
    assert cache.open(path).dtype == data.dtype


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i4', 'fortran_order': False, 'shape': (3L, 4L), }",
        '{"shape":(3,4),"fortran_order":False,"descr":"<i4"}',
        " {'descr': 'int32', 'fortran_order': False, 'shape': (3, 4,)} \r",
    ],
)
def test_headers_from_other_writers(cache, path, header):
    assert same_bytes(cache.open(with_header(path, header))[:], DATA)


def test_a_header_needs_no_newline_but_text_mode_damage_is_caught(cache, path):
    np.save(path, DATA[:2])
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"\n", b" "))
    assert same_bytes(cache.open(path)[:], DATA[:2])
    path.write_bytes(whole.replace(b"\n", b"\r\n"))
    with pytest.raises(ws.FormatError, match="text mode"):
        cache.open(path)


def test_a_second_array_in_the_file_is_left_alone(cache, path):
    with path.open("wb") as file:
        np.save(file, DATA)
        np.save(file, DATA + 1)
    assert same_bytes(cache.open(path)[:], DATA)


def test_fortran_order_is_read_where_it_is_c_order_too(cache, path):
    with_header(path, "{'descr': '<i4', 'fortran_order': True, 'shape': (12, 1)}")
    assert same_bytes(cache.open(path)[:], DATA.reshape(12, 1))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (np.asfortranarray(DATA), "Fortran"),
        (DATA.astype(">i4"), "big-endian"),
        (np.zeros(2, [("a", "<i4"), ("b", [("c", ">f4", 2)])]), "big-endian"),
        (DATA.astype(object), "object"),
        (np.zeros(2, "i4,O"), "object"),
    ],
)
def test_what_a_kernel_would_misread_is_refused_by_name(cache, path, data, name):
    np.save(path, data)
    with pytest.raises(ws.FormatError, match=rf"x\.npy.*{name}"):
        cache.open(path)


def test_a_file_cut_anywhere_is_refused(cache, path):
    np.save(path, DATA)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ws.FormatError, match=r"cut short|empty"):
            cache.open(path)


@pytest.mark.parametrize(
    ("header", "version", "message"),
    [
        ("{}", 4, r"version 4\.0"),
        ("__import__('os').abort()", 1, "damaged"),
        ("[" * 5000, 1, "nested"),
        (" " * (1 << 20), 2, "limit"),
        ("{'descr': '<i4', 'shape': (3, 4)}", 1, "fortran_order"),
        ("{'descr': '<i4', 'fortran_order': 0, 'shape': (3, 4)}", 1, "True or False"),
        ("{'descr': 'wat', 'fortran_order': False, 'shape': (3, 4)}", 1, "not a dtype"),
        ("{'descr': 5, 'fortran_order': False, 'shape': (3, 4)}", 1, "not a dtype"),
        ("{'descr': '<i4', 'fortran_order': False, 'shape': (-3, -4)}", 1, "lengths"),
        (f"{{'descr': '<i4', 'fortran_order': False, 'shape': {(2**62, 4)}}}", 1, "cut short"),
        (f"{{'descr': '<i4', 'fortran_order': False, 'shape': {(1,) * 65}}}", 1, "65 axes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_header(cache, path, header, version, message):
    with pytest.raises(ws.FormatError, match=message):
        cache.open(with_header(path, header, version))


def test_what_is_not_a_npy_is_named(cache, tmp_path):
    np.savez(tmp_path / "zip", DATA)
    (tmp_path / "gzip").write_bytes(gzip.compress(b"x"))
    DATA.tofile(tmp_path / "raw")
    os.mkfifo(tmp_path / "pipe")
    before = len(list(os.scandir("/proc/self/fd")))
    for name, message in [
        ("zip.npz", "zip archive"),
        ("gzip", "gzip"),
        ("raw", "dtype"),
        ("pipe", "a pipe"),
    ]:
        with pytest.raises(ws.FormatError, match=message):
            cache.open(tmp_path / name)
    with pytest.raises(IsADirectoryError):
        cache.open(tmp_path)
    with pytest.raises(FileNotFoundError):
        cache.open(tmp_path / "missing")
    assert len(list(os.scandir("/proc/self/fd"))) <= before


def test_raw_files(cache, path):
    DATA.tofile(path)
    assert same_bytes(cache.open(path, dtype="int32")[:], DATA.ravel())
    assert same_bytes(
        cache.open(str(path), dtype="i4", offset=16, shape=(-1, 2))[:], DATA[1:].reshape(4, 2)
    )
    assert same_bytes(cache.open(path, dtype="i4", shape=5)[:], DATA.ravel()[:5])
    assert cache.open(path, dtype="i4", offset=48).shape == (0,)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "i4", "offset": 2}, ws.FormatError, "not a multiple of 4"),
        ({"dtype": "i4", "shape": 13}, ws.FormatError, "cut short"),
        ({"dtype": "i4", "offset": 52}, ws.FormatError, "cut short"),
        ({"dtype": "i4", "offset": -4}, ValueError, "negative"),
        ({"dtype": "i4", "shape": (-1, -1)}, ValueError, "one -1"),
        ({"dtype": ">i4"}, TypeError, "big-endian"),
        ({"shape": 12}, ValueError, "dtype"),
        ({"dtype": "i4", "mode": "w"}, ValueError, "mode"),
    ],
)
def test_a_raw_file_described_wrongly(cache, path, options, error, message):
    DATA.tofile(path)
    with pytest.raises(error, match=message):
        cache.open(path, **options)


def test_a_header_is_never_read_as_data(cache, path):
    np.save(path, DATA)
    assert same_bytes(cache.open(path, dtype="int32")[:], DATA)
    with pytest.raises(ValueError, match="offset=128"):
        cache.open(path, dtype="float32")
