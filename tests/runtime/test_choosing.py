import pytest

import warpstore as ws
from warpstore.backends.cuda import driver
from warpstore.sizes import format_size, parse_size


def test_the_environment_overrides_the_default(monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cpu")
    assert ws.device().name == "cpu"
    monkeypatch.setenv("WARPSTORE_DEVICE", "tpu")
    with pytest.raises(ValueError, match="no device 'tpu'"):
        ws.device()


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(ws.DeviceError, match="cuda:99 is not there"):
        ws.device("cuda:99")


def test_a_gpu_with_an_old_driver_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.delenv("WARPSTORE_DEVICE", raising=False)
    monkeypatch.setattr(driver.cu, "cuInit", lambda flags: (0,))
    monkeypatch.setattr(driver.cu, "cuDriverGetVersion", lambda: (0, 12080))
    monkeypatch.setattr(driver, "usable", driver.usable.__wrapped__)
    with pytest.warns(UserWarning, match="driver is for CUDA 12"):
        assert ws.device().name == "cpu"


def test_seeds_share_one_device():
    one, other = ws.device("cpu", seed=1), ws.device("cpu", seed=2)
    out = one.zeros(1, "int32")
    other.compile("__global__ void set(int* x) { *x = 5; }", "set").launch(1, 1, out)
    assert one == other
    assert out.numpy()[0] == 5
    with pytest.raises(ValueError, match="seed"):
        ws.device("cpu", seed=-1)


@pytest.mark.parametrize(
    ("text", "size"),
    [(7, 7), ("4096", 4096), ("2GiB", 2 << 30), (" 1.5 gb", 15 * 10**8), ("4k", 4096), ("3B", 3)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1", "1.5", "2 GiBs", "1,024", "1e9", -5, 1.5, True])
def test_what_is_not_a_size(text):
    with pytest.raises((TypeError, ValueError), match=r"size|bytes"):
        parse_size(text)


def test_sizes_read_well():
    assert [format_size(n) for n in (0, 1023, 1536, 8 << 30)] == [
        "0 B",
        "1023 B",
        "1.5 KiB",
        "8 GiB",
    ]
