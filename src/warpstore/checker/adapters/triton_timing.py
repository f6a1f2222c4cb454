"""Triton's autotuner and benchmarks on the CPU device, whose times say nothing about a GPU's."""

import contextlib
import functools
import inspect
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton import testing
from triton.runtime import Autotuner, driver

from warpstore.checker.adapters.launches import is_emulating
from warpstore.checker.adapters.patcher import Patch
from warpstore.checker.adapters.triton_driver import CpuDriver

# Each autotuner's winners on the CPU device, which a GPU must not inherit.
_winners = weakref.WeakKeyDictionary[object, dict[object, object]]()


def patches() -> list[Patch]:
    return [
        Patch(Autotuner, "run", _wrap_tuning),
        Patch(testing, "do_bench", _wrap_benchmark),
        Patch(testing, "do_bench_cudagraph", _wrap_benchmark),
    ]


def _wrap_tuning(run: Callable[..., object]) -> Callable[..., object]:
    def tuned(tuner: Any, /, *args: object, **options: object) -> object:
        if not is_emulating():
            return run(tuner, *args, **options)
        winners = _winners.setdefault(tuner, {})
        with _overridden(tuner, cache=winners, cache_results=False, do_bench=_tie):
            return run(tuner, *args, **options)

    return tuned


def _tie(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Run a candidate once. All get the same time, so the first one that can run wins."""
    launch()
    return [1.0] * len(quantiles)


@contextlib.contextmanager
def _overridden(owner: object, **values: object) -> Iterator[None]:
    attributes = vars(owner)
    originals = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values.keys() - originals.keys():
            attributes.pop(name, None)
        attributes.update(originals)


def _wrap_benchmark(benchmark: Callable[..., object]) -> Callable[..., object]:
    signature = inspect.signature(benchmark)

    @functools.wraps(benchmark)
    def timed(*args: Any, **options: Any) -> object:
        # Not `is_emulating`: a module that imports this name keeps it after the check has ended.
        if not isinstance(driver.active, CpuDriver):
            return benchmark(*args, **options)
        given = signature.bind(*args, **options)
        given.apply_defaults()
        return _time_once(**given.arguments)

    return timed


def _time_once(
    fn: Callable[[], object],
    grad_to_none: Sequence[Any] | None,
    quantiles: Sequence[float] | None,
    return_mode: str,
    **durations: object,
) -> object:
    for tensor in grad_to_none or ():
        tensor.grad = None
    start = time.perf_counter()
    fn()
    milliseconds = [1e3 * (time.perf_counter() - start)]
    return testing._summarize_statistics(milliseconds, quantiles, return_mode)  # noqa: SLF001
