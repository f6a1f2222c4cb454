"""Casting batches that are on the device. The host's rule is tested in runtime/test_casting.py."""

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite

import warpstore as ws
from warpstore.primitives import cast
from warpstore.primitives.columns import Column
from warpstore.runtime.queue import queue_for
from warpstore.runtime.resource import Resource

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


class Owner(Resource):
    def __init__(self, device):
        super().__init__(device)
        self.record = self.runtime.errors.new_record(self, "an owner")


def keys(dtype):
    return Column("key", np.dtype(dtype), is_key=True)


def to_device(dev, numbers, column, shape=None):
    return cast.to_device(queue_for(dev), dev.asarray(numbers), column, shape)


@pytest.mark.parametrize("target", INTEGERS)
def test_integers_are_cast_up_to_the_ends_of_the_range_and_no_further(dev, target):
    column, wanted = keys(target), np.iinfo(target)
    for source in INTEGERS:
        given = np.iinfo(source)
        least, greatest = max(given.min, wanted.min), min(given.max, wanted.max)
        converted = to_device(dev, np.array([least, 0, greatest], source), column)
        assert converted.numpy().view(target).tolist() == [least, 0, greatest]
        for beyond in (least - 1, greatest + 1):
            if given.min <= beyond <= given.max:
                with pytest.raises(ValueError, match=f"key {beyond} does not fit {target}"):
                    to_device(dev, np.array([0] * 300 + [beyond], source), column)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_is_a_value_but_no_key(dev, dtype):
    numbers = np.array([-np.inf, np.inf, -0.0, -np.nan], dtype)
    assert np.array_equal(to_device(dev, numbers[:3], keys(dtype)), numbers[:3])
    with pytest.raises(ValueError, match="NaN"):
        to_device(dev, numbers, keys(dtype))
    values = to_device(dev, numbers, Column("value", np.dtype(dtype)))
    assert values.numpy().tobytes() == numbers.tobytes()


def test_a_batch_whose_bits_are_right_is_not_copied(dev):
    for dtype in ("uint64", "int64"):
        given = dev.asarray(np.arange(3, dtype=dtype))
        assert cast.to_device(queue_for(dev), given, keys("uint64")) is given


def test_what_no_kernel_casts_goes_through_the_host(dev):
    assert to_device(dev, np.array([1, 2]), keys("float32")).numpy().tolist() == [1.0, 2.0]
    assert to_device(dev, np.array([7]), keys("int32"), (2, 1)).numpy().tolist() == [[7], [7]]
    with pytest.raises(ValueError, match=r"have the shape \(2,\)"):
        to_device(dev, np.array([1, 2]), keys("int32"), (3,))


def test_ctrl_c_during_a_check_does_not_fail_the_next(dev, monkeypatch):
    def interrupt(events):
        monkeypatch.undo()
        raise KeyboardInterrupt

    bad, column = dev.asarray(np.array([-1])), keys("uint64")
    to_device(dev, np.array([1]), column)
    monkeypatch.setattr(queue_for(dev).runtime, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cast.to_device(queue_for(dev), bad, column)
    assert to_device(dev, np.array([1]), column).numpy().tolist() == [1]


def test_a_captured_check_needs_an_owner_to_report_to(dev):
    given, column, owner = dev.zeros(2, "int64"), keys("uint32"), Owner(dev)
    with capturing(dev) as graph:
        with pytest.raises(ws.DeviceError, match="give keys of uint32"):
            cast.to_device(queue_for(dev), given, column)
        converted = cast.to_device(queue_for(dev), given, column, owner=owner)
    overwrite(given, [1, 2**32])
    graph.replay()
    with pytest.raises(ws.KernelError, match="key 4294967296 does not fit uint32"):
        converted.numpy()
    overwrite(given, [1, 2])
    graph.replay()
    assert converted.numpy().tolist() == [1, 2]
