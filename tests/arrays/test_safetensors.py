"""Tensors by name, from files that are whole and files that are damaged."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import same_bytes

import warpstore as ws
from warpstore.arrays.formats import safetensors

DTYPES = {
    "BOOL": "?",
    **{f"{kind}{8 * n}": f"{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": f"f{n}" for n in (2, 4, 8)},
    "C64": "c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
KINDS = {np.dtype(dtype): kind for kind, dtype in DTYPES.items()}
DATA = np.arange(12, dtype="i4").reshape(3, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def entry(kind="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": kind, "shape": shape, "data_offsets": offsets}


def write(path, header, data=b"abcd"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def save(path, tensors, padding=0):
    """The header lists the tensors in another order than the data has them."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        offsets = len(data), len(data) + tensor.nbytes
        header[name] = entry(KINDS[tensor.dtype], tensor.shape, offsets)
        data += tensor.tobytes()
    text = json.dumps(header, sort_keys=True, ensure_ascii=False) + " " * padding
    return write(path, text.encode(), data)


@pytest.mark.parametrize("padding", [0, 3])
def test_every_dtype_at_any_offset(cache, path, padding):
    values = np.random.default_rng(0).integers(0, 100, (67, 5))
    tensors = {f"层.{kind}": values.astype(dtype) for kind, dtype in DTYPES.items()}
    save(path, tensors, padding)
    for name, tensor in tensors.items():
        assert same_bytes(cache.open(path, name=name)[[66, 0, 25]], tensor[[66, 0, 25]])


def test_scalars_and_empty_tensors(cache, path):
    save(path, {"none": DATA[:0], "": np.array(2.5), "thin": DATA[:, :0], "x": DATA})
    assert cache.open(path, name="").shape == ()
    assert same_bytes(cache.open(path, name="none")[:], DATA[:0])
    assert same_bytes(cache.open(path, name="thin")[:], DATA[:, :0])
    assert same_bytes(cache.open(path, name="x")[:], DATA)


def test_a_wrong_name_lists_the_closest_first(cache, path):
    save(path, {f"block.{n}.bias": DATA for n in range(50)} | {"model.embed.weight": DATA})
    with pytest.raises(ValueError, match=r"no tensor 'embed.wieght'; it has 'model.embed.weight'"):
        cache.open(path, name="embed.wieght")
    with pytest.raises(ValueError, match=r"name: it has 'block.0.bias'.* and 46 more"):
        cache.open(path)
    with pytest.raises(ValueError, match="no tensor '__metadata__'"):
        cache.open(path, name="__metadata__")
    with pytest.raises(ValueError, match="it has no tensors"):
        cache.open(write(path, b"{}      ", b""))


def test_a_name_where_it_means_nothing(cache, path, tmp_path):
    save(path, {"x": DATA})
    for description in ({"dtype": "i4"}, {"offset": 8}, {"shape": 12}):
        with pytest.raises(ValueError, match="its own dtype"):
            cache.open(path, name="x", **description)
    with pytest.raises(TypeError, match="is a str"):
        cache.open(path, name=0)
    np.save(tmp_path / "x.npy", DATA)
    with pytest.raises(ValueError, match=r"is a \.npy"):
        cache.open(tmp_path / "x.npy", name="x")


def test_the_header_is_never_read_as_data(cache, path):
    offset = save(path, {"x": DATA}).stat().st_size - DATA.nbytes
    with pytest.raises(ValueError, match=f"'x'.*offset={offset}"):
        cache.open(path, dtype="u1")
    assert same_bytes(cache.open(path, dtype="i4", offset=offset)[:], DATA.ravel())


@pytest.mark.parametrize("opening", [b"{", b'{"', b"{}"])
def test_raw_integers_are_not_taken_for_a_header(cache, path, opening):
    np.array([2, int.from_bytes(opening, "little"), 7, 7]).tofile(path)
    assert cache.open(path, dtype="i8").shape == (4,)


@pytest.mark.parametrize(
    ("kind", "length", "message"),
    [("F4", 6, "F4, whose 4-bit"), ("F6_E2M3", 4, "F6_E2M3"), ("Q3", 8, "unknown dtype 'Q3'")],
)
def test_a_dtype_that_cannot_be_read_spoils_only_its_tensor(cache, path, kind, length, message):
    write(path, {"a": entry(kind, [length], (0, 3)), "b": entry("U8", [1], (3, 4))})
    with pytest.raises(ws.FormatError, match=message):
        cache.open(path, name="a")
    assert cache.open(path, name="b")[:].numpy().tobytes() == b"d"


def test_a_file_cut_anywhere_is_refused(cache, path):
    whole = save(path, {"x": DATA, "y": DATA}).read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ws.FormatError, match="cut short"):
            cache.open(path, name="x")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b'{"x": ', "not JSON"),
        (b'{"\xff": 1}', "UTF-8"),
        (b"[]", "not a JSON object"),
        (b'{"x":' + b"[" * 100_000, "nested"),
        (b'{"x": {}, "x": {}}', "duplicate key 'x'"),
        (b'{"x": {"dtype": "U8", "dtype": "I8"}}', "duplicate key 'dtype'"),
        ({"x": 1}, "no dtype"),
        ({"x": {"dtype": "U8"}}, "list of lengths"),
        ({"x": entry(shape=[-2, -2])}, "list of lengths"),
        ({"x": entry(shape=[4.0])}, "list of lengths"),
        ({"x": entry(shape=[1] * 65)}, "65 axes"),
        ({"x": entry(offsets=[4, 0])}, "a start and an end"),
        ({"x": entry(offsets=[4])}, "a start and an end"),
        ({"x": entry("F32")}, "disagrees with its shape"),
        ({"x": entry(), "y": entry(shape=[2], offsets=[2, 4])}, "'x' and 'y' overlap"),
        ({"x": entry(shape=[2], offsets=[2, 4])}, "no tensor, before 'x'"),
        ({"x": entry(shape=[2], offsets=[0, 2])}, "belong to no tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header(cache, path, header, message):
    with pytest.raises(ws.FormatError, match=f"weights.*{message}"):
        cache.open(write(path, header), name="x")


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"\xff" * 8 + b"{}", "limit of 100000000"), (b"version https://git-lfs.x", "LFS pointer")],
)
def test_what_only_claims_to_be_safetensors(cache, tmp_path, contents, message):
    (path := tmp_path / "model.safetensors").write_bytes(contents)
    for options in ({"name": "x"}, {"dtype": "u1"}, {}):
        with pytest.raises(ws.FormatError, match=message):
            cache.open(path, **options)


def test_a_header_is_parsed_once_until_it_changes(cache, path, monkeypatch):
    parsed, parse = [], safetensors._parse
    monkeypatch.setattr(safetensors, "_parse", lambda text: parsed.append(text) or parse(text))
    safetensors._recent.clear()
    save(path, {"a": DATA, "b": DATA})
    assert cache.open(path, name="a").shape == cache.open(path, name="b").shape == (3, 4)
    assert len(parsed) == 1
    save(path, {"a": DATA.T, "b": DATA})
    assert cache.open(path, name="a").shape == (4, 3)
