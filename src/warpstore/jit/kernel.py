"""`warpstore.jit`."""

import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warpstore.backends.protocol import Stream
from warpstore.compiler import numba_cuda
from warpstore.compiler.parameters import Parameter
from warpstore.jit.exceptions import Raiser, Raisers
from warpstore.jit.signature import Argument, Given, describe, home_of
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.kernel import Kernel, LaunchCache
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import queue_for
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.tracing import compilable
from warpstore.sizes import format_count


def jit(function: Callable[..., object], /) -> Kernel:
    """A function in Numba's CUDA dialect as a Kernel, which runs where its arguments are.

    It is compiled at the first launch with each set of types. Other such functions may call it.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"jit takes a plain function, as in @ws.jit, not {function!r}")
    return PythonKernel(function)


class _Form(NamedTuple):
    launches: LaunchCache
    raisers: Raisers
    cooperative: bool


@compilable
class PythonKernel(Kernel):
    """It has no code of its own: each launch goes to the form for its device and types."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = function.__name__
        self._signature = inspect.signature(function, follow_wrapped=False)
        for each in self._signature.parameters.values():
            if each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                raise TypeError(f"a kernel's parameters are positional, and {each} is not")
        self._dispatcher = numba_cuda.load().jit(function, device=True, lineinfo=True)
        self._forms: dict[tuple[Runtime, tuple[Argument, ...]], _Form] = {}
        functools.update_wrapper(self, function, updated=())

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: object,
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
    ) -> None:
        device = home_of(args)
        queue = queue_for(device, stream)
        queue.runtime.refuse_if_forked()
        given = self._describe(args, queue.stream)
        form = self._form(queue.runtime, tuple(each.argument for each in given))
        tail = _Tail(form.raisers.own, [length for each in given for length in each.lengths])
        launch = form.launches.get(queue, grid, block, shared, cooperative or form.cooperative)
        launch([*(each.value for each in given), tail])

    def __repr__(self) -> str:
        return f"Kernel({self._name!r})"

    @property
    def _numba_type_(self) -> Any:
        """By which Numba takes it for a device function."""
        return self._dispatcher._numba_type_

    def _describe(self, args: Sequence[object], stream: Stream) -> list[Given]:
        parameters = list(self._signature.parameters.values())
        defaults = [each.default for each in parameters[len(args) :]]
        if len(args) > len(parameters) or any(each is inspect.Parameter.empty for each in defaults):
            expected = format_count(len(parameters), "argument", "arguments")
            raise TypeError(f"{self._name} takes {expected}, not {len(args)}")
        given = []
        for position, value in enumerate((*args, *defaults), 1):
            try:
                given.append(describe(value, stream))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"argument {position} of {self._name}: {error}") from None
        return given

    def _form(self, runtime: Runtime, arguments: tuple[Argument, ...]) -> _Form:
        if (runtime, arguments) not in self._forms:
            from warpstore.jit.compilation import build

            built = build(self._dispatcher, arguments, runtime.backend.architecture)
            launches = LaunchCache(LoadedKernel(runtime, self._name, built.compiled))
            raisers = Raisers(runtime, self._name)
            self._forms[runtime, arguments] = _Form(launches, raisers, built.cooperative)
        return self._forms[runtime, arguments]


class _Tail(Container):
    """A ws::detail::python::Tail."""

    def __init__(self, raiser: Raiser, lengths: Sequence[int]) -> None:
        self._raiser = raiser
        self._lengths = struct.pack(f"<{len(lengths) + 1}q", *lengths, 0)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        record = self._raiser.record
        return Lease(record.describe() + self._lengths, (), (record,), False, self._raiser)
