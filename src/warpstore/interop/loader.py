"""Shuffled batches of Arrays, as tensors on their device."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from warpstore.arrays.array import Array, page_cache_of
from warpstore.errors import DeviceError
from warpstore.interop.prefetcher import Prefetcher, torch
from warpstore.interop.sampler import Order
from warpstore.interop.tensors import check_has_tensor_rows
from warpstore.runtime.tracing import compilable

_STATE_VERSION = 1


@dataclass
class _Position:
    epoch: int
    batch: int = 0  # how many have been delivered
    is_started: bool = False  # by a loop, so that the next loop starts another epoch


@compilable
class Loader:
    """An iterable of shuffled batches of Arrays' rows, as tensors on their device.

    Each loop over it is a new epoch. The next batch is gathered during the current step, on a
    separate stream and with no worker processes. `len(loader)` is the batches of an epoch.

    A loop raises StorageError for a failed read, at the latest before the epoch's last batch, and
    DeviceError in a forked process or during the capture of a CUDA graph.

    Args:
        arrays: An Array, which gives a tensor for each batch, or a list of Arrays of one length on
            one device, which gives a tuple.
        batch_size: The samples in a batch, on each rank.
        window: Makes each sample this many consecutive rows, and not one row.
        stride: The rows from one window's start to the next one's. The default is `window`.
        shuffle: Whether each epoch has a new random order.
        seed: Fixes the order of every epoch. All ranks must use the same one.
        drop_last: Whether to leave out a last batch that is short.
        rank: Which shard of each epoch to load. Give it together with `world_size`.
        world_size: The number of shards. Both default to those of torch.distributed if that is
            initialised, and else to one shard.

    Raises:
        TypeError: An argument has the wrong type, or a tensor cannot hold an Array's dtype.
        ValueError: A number is out of range, an Array is closed or has no axes, the Arrays differ
            in length or device, or there are too few samples for one batch.
    """

    def __init__(
        self,
        arrays: Array | Sequence[Array],
        batch_size: int,
        *,
        window: int | None = None,
        stride: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._is_single = isinstance(arrays, Array)
        arrays = _check_arrays([arrays] if isinstance(arrays, Array) else arrays)
        if window is not None:
            window = _integer("window", window, 1)
            stride = window if stride is None else _integer("stride", stride, 1)
        elif stride is not None:
            raise ValueError("stride is the distance between windows, so it needs window")
        rank, world_size = _shard(rank, world_size)
        self._order = order = Order(
            samples=max((len(arrays[0]) - (window or 1)) // (stride or 1) + 1, 0),
            batch_size=_integer("batch_size", batch_size, 1),
            window=window,
            stride=stride or 1,
            shuffle=bool(shuffle),
            seed=_integer("seed", seed, 0),
            drop_last=bool(drop_last),
            world_size=world_size,
        )
        if not order.batches:
            raise ValueError(
                f"{arrays[0]!r} has {order.samples} {'windows' if window else 'rows'}, too few for "
                f"a batch{f' of {batch_size}' * order.drop_last} with world_size={world_size}"
            )
        self._prefetcher = Prefetcher(arrays, order, rank)
        self._position = _Position(0)
        self._pid = os.getpid()

    @property
    def epoch(self) -> int:
        """The current epoch, or the next one once a loop has finished."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run an epoch. A state just loaded keeps its position in that epoch.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            TypeError, ValueError: It is not an integer between 0 and 2**64 - 1.
        """
        if (
            epoch := _integer("epoch", epoch, 0)
        ) != self._position.epoch or self._position.is_started:
            self._position = _Position(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Wait for the batches delivered so far, and return the loader's position.

        Returns:
            A dict that JSON can hold, for `load_state_dict`. It is the same on every rank.

        Raises:
            StorageError: A read for one of those batches failed, so write no checkpoint.
            DeviceError: A CUDA graph is being captured on the current stream.
        """
        self._prefetcher.wait_for_delivered()
        position = {"epoch": self._position.epoch, "batch": self._position.batch}
        return {"version": _STATE_VERSION, **position, **self._order._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop resume after the last batch that the state had delivered.

        Args:
            state: A result of `state_dict`.

        Raises:
            TypeError: It is not a dict.
            ValueError: It is not a loader's state, or is from a loader with another number of
                samples or with other arguments, apart from `rank`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"a loader's state is a dict, not {type(state).__name__}")
        if (version := state.get("version", _STATE_VERSION)) != _STATE_VERSION:
            raise ValueError(f"the state has version {version!r}; this reads {_STATE_VERSION}")
        if missing := [
            key for key in ("version", "epoch", "batch", *Order._fields) if key not in state
        ]:
            raise ValueError(f"this is not a loader's state, since it has no {missing[0]!r}")
        for name, own in self._order._asdict().items():
            if state[name] != own:
                raise ValueError(f"the state has {name}={state[name]!r}, and this loader {own!r}")
        self._position = _Position(
            _integer("the state's epoch", state["epoch"], 0),
            _integer("the state's batch", state["batch"], 0, len(self)),
        )

    def __len__(self) -> int:
        return self._order.batches

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._pid:
            raise DeviceError(
                "this Loader was made before the process was forked, and each worker would repeat "
                "its batches; it needs no workers, so loop over it in the process that made it"
            )
        if self._position.is_started:
            self._position = _Position(self._position.epoch + 1)
        self._position.is_started = True
        return self._batches(self._position)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled and needs no workers; save its state_dict()")

    def _batches(self, position: _Position) -> Iterator[Any]:
        prefetcher, last, ahead = self._prefetcher, len(self) - 1, None
        for batch in range(position.batch, last + 1):
            fetch = ahead or prefetcher.start(position.epoch, batch)
            ahead = prefetcher.start(position.epoch, batch + 1) if batch < last else None
            while (tensors := prefetcher.deliver(fetch, wait=batch == last)) is None:
                fetch = prefetcher.start(position.epoch, batch)
            position.batch = batch + 1
            yield tensors[0] if self._is_single else tensors
        if self._position is position:
            self._position = _Position(position.epoch + 1)


def order_of(loader: Loader) -> Order:
    return loader._order  # noqa: SLF001


def _check_arrays(arrays: Sequence[Array]) -> Sequence[Array]:
    for array in arrays if isinstance(arrays, list | tuple) else [arrays]:
        if not isinstance(array, Array):
            raise TypeError(f"a Loader takes Arrays from a Cache, not {type(array).__name__}")
        check_has_tensor_rows(array)
        if len(array) != len(arrays[0]):
            raise ValueError(f"{array!r} and {arrays[0]!r} differ in length")
        if page_cache_of(array).device != page_cache_of(arrays[0]).device:
            raise ValueError(f"{array!r} and {arrays[0]!r} are on different devices")
    if not arrays:
        raise ValueError("a Loader takes at least one Array")
    page_cache_of(arrays[0]).runtime.raise_errors()
    return arrays


def _shard(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        group = torch.distributed
        joined = group.is_available() and group.is_initialized()
        return (group.get_rank(), group.get_world_size()) if joined else (0, 1)
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither")
    world_size = _integer("world_size", world_size, 1)
    return _integer("rank", rank, 0, world_size - 1), world_size


def _integer(name: str, value: Any, least: int, most: int = 2**64 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is an integer, not {value!r}") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} is {bound}, not {number}")
    return number
