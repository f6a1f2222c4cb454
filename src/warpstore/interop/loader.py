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

_STATE_VERSION = 1


@dataclass
class _Place:
    epoch: int
    batch: int = 0  # how many have been handed out
    taken: bool = False  # by a loop, so that the next loop starts another epoch


class Loader:
    """Batches of an Array's rows, or tuples of them from several Arrays of one length.

    With `window`, a sample is that many rows in a run, and one starts every `stride` rows. Each
    loop over the loader is a new epoch. `rank` and `world_size` default to torch.distributed's.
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
        self._alone = isinstance(arrays, Array)
        arrays = _checked([arrays] if isinstance(arrays, Array) else arrays)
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
        self._fetcher = Prefetcher(arrays, order, rank)
        self._place = _Place(0)
        self._process = os.getpid()

    @property
    def epoch(self) -> int:
        """The one under way, or the next if a loop has finished it."""
        return self._place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run this epoch. A state just loaded keeps its place within it."""
        if (epoch := _integer("epoch", epoch, 0)) != self._place.epoch or self._place.taken:
            self._place = _Place(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It waits for the batches handed out, and raises if one failed."""
        self._fetcher.confirm()
        place = {"epoch": self._place.epoch, "batch": self._place.batch}
        return {"version": _STATE_VERSION, **place, **self._order._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from the batch after the last that was handed out."""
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
        self._place = _Place(
            _integer("the state's epoch", state["epoch"], 0),
            _integer("the state's batch", state["batch"], 0, len(self)),
        )

    def __len__(self) -> int:
        return self._order.batches

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._process:
            raise DeviceError(
                "this Loader was made before the process was forked, and each worker would repeat "
                "its batches; it needs no workers, so loop over it in the process that made it"
            )
        if self._place.taken:
            self._place = _Place(self._place.epoch + 1)
        self._place.taken = True
        return self._batches(self._place)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled and needs no workers; save its state_dict()")

    def _batches(self, place: _Place) -> Iterator[Any]:
        fetcher, last, ahead = self._fetcher, len(self) - 1, None
        for batch in range(place.batch, last + 1):
            fetch = ahead or fetcher.start(place.epoch, batch)
            ahead = fetcher.start(place.epoch, batch + 1) if batch < last else None
            while not fetcher.seems_sound(fetch, wait=batch == last):
                fetch = fetcher.start(place.epoch, batch)
            tensors = fetcher.hand_over(fetch)
            place.batch = batch + 1
            yield tensors[0] if self._alone else tensors
        if self._place is place:
            self._place = _Place(place.epoch + 1)


def order_of(loader: Loader) -> Order:
    return loader._order  # noqa: SLF001


def _checked(arrays: Sequence[Array]) -> Sequence[Array]:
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


def _integer(name: str, given: Any, least: int, most: int = 2**64 - 1) -> int:
    try:
        value = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} is an integer, not {given!r}") from None
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} is {bound}, not {value}")
    return value
