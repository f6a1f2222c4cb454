"""A new file is what its suffix says."""

import json

import numpy as np
import pytest
from support import same_bytes

DATA = np.arange(6000, dtype="uint16").reshape(-1, 3)


def create(cache, path, data=DATA):
    with cache.create(path, data.shape, data.dtype) as y:
        y[:] = data
    return path


@pytest.mark.parametrize("name", ["train.bin", "A.RAW", "x.dat", "x.u16", "train.bin.tmp"])
@pytest.mark.parametrize("rows", [0, 200])
def test_a_raw_suffix_gets_no_header(cache, tmp_path, name, rows):
    path = create(cache, tmp_path / name, DATA[:rows])
    assert path.read_bytes() == DATA[:rows].tobytes()
    assert same_bytes(cache.open(path, dtype="uint16", shape=(-1, 3))[:], DATA[:rows])


@pytest.mark.parametrize("name", ["x.npy", "x", "x.bin.npy", "x.features", "run.3", "x.tmp"])
def test_any_other_name_gets_a_npy(cache, tmp_path, name):
    assert np.array_equal(np.load(create(cache, tmp_path / name, DATA[:9])), DATA[:9])


@pytest.mark.parametrize(("dtype", "kind"), [("uint16", "U16"), ("bfloat16", "BF16")])
def test_safetensors_gets_one_tensor(cache, tmp_path, dtype, kind):
    path = tmp_path / "m.safetensors"
    with cache.create(path, (np.int64(9), 3), dtype) as y:
        y[:] = data = DATA[:9].astype(y.dtype)
    whole = path.read_bytes()
    assert int.from_bytes(whole[:8], "little") == 4088
    entry = {"dtype": kind, "shape": [9, 3], "data_offsets": [0, 54]}
    assert (json.loads(whole[8:4096]), whole[4096:]) == ({"array": entry}, data.tobytes())
    for options in ({}, {"name": "array"}, {"dtype": dtype}):
        assert same_bytes(cache.open(path, **options)[:], data)
    with pytest.raises(ValueError, match="offset=4096"):
        cache.open(path, dtype="int16")


@pytest.mark.parametrize(
    ("names", "dtype", "message"),
    [
        *[(f"x.{each}", "u2", f"not write .{each} ") for each in ("npz", "pt", "h5", "csv")],
        ("x.npy.gz", "u2", "not write .gz "),
        ("x.safetensors", "u2,u2", "cannot hold"),
        (["a.npy", "b.bin"], "u2", "b.bin.*not a .bin file"),
        (["a.safetensors", "b"], "u2", "not a .safetensors file"),
    ],
)
def test_a_format_that_is_not_written_is_refused(
    cache, tmp_path, monkeypatch, names, dtype, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        cache.create(names, 8, dtype, layout="replicate" if isinstance(names, list) else None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["train.bin", "m.safetensors", "x.pt"])
def test_a_npy_under_another_suffix_is_read_by_its_header(cache, tmp_path, path, name):
    renamed = create(cache, path, DATA[:9]).rename(tmp_path / name)
    for options in ({}, {"dtype": "uint16"}, {"dtype": "uint16", "shape": (9, 3)}):
        assert same_bytes(cache.open(renamed, **options)[:], DATA[:9])
