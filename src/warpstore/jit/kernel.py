"""`warpstore.jit`."""

import functools
import inspect
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warpstore.compiler import numba_cuda
from warpstore.compiler.parameters import Parameter
from warpstore.jit.exceptions import Raiser
from warpstore.jit.signature import Argument, describe, home_of
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.kernel import Kernel, LaunchCache
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import queue_for
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.tracing import compilable
from warpstore.sizes import format_count


def jit(function: Callable[..., object], /) -> Kernel:
    """Turn a function in Numba's CUDA dialect into a Kernel, which runs where its arguments are.

    It is compiled at its first launch with each set of types. Other such functions may call it.

    Args:
        function: A plain function with positional parameters. Use it as the decorator `@ws.jit`.

    Returns:
        A Kernel. Its launches raise CompileError if Numba cannot compile the function.

    Raises:
        TypeError: It is not such a function.
        ImportError: The `jit` extra is not installed.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"jit takes a plain function, as in @ws.jit, not {function!r}")
    return PythonKernel(function)


class _Form(NamedTuple):
    launches: LaunchCache
    tails: "_Tails"
    cooperative: bool


class _LastLaunch(threading.local):
    last: Any = None, None, None  # what it was made for, the launch, and its tail


@compilable
class PythonKernel(Kernel):
    """A kernel with no code of its own. Each launch goes to the form for its device and types."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = function.__name__
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._defaults = [each.default for each in parameters]
        for each in parameters:
            if each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                raise TypeError(f"a kernel's parameters are positional, and {each} is not")
        self._dispatcher = numba_cuda.load().jit(function, device=True, lineinfo=True)
        self._forms: dict[tuple[object, ...], _Form] = {}
        self._thread = _LastLaunch()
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
        queue = queue_for(home_of(args), stream)
        if len(args) != len(self._defaults):
            args = self._with_defaults(args)
        key: list[object] = [queue, grid, block, shared, cooperative]
        values: list[object] = []
        for value in args:
            try:
                described, value = describe(value, queue)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"argument {len(values) + 1} of {self._name}: {error}") from None
            key.append(described)
            values.append(value)
        # Most launches are like the last, and comparing is quicker than hashing.
        last_key, launch, tail = self._thread.last
        if not (type(grid) is type(block) is type(shared) is int and key == last_key):
            launch, tail = self._prepare(*key)
            self._thread.last = key, launch, tail
        values.append(tail)
        launch(values)

    def __repr__(self) -> str:
        return f"Kernel({self._name!r})"

    @property
    def _numba_type_(self) -> Any:
        """The type by which Numba takes it for a device function."""
        return self._dispatcher._numba_type_

    def _with_defaults(self, args: tuple[object, ...]) -> tuple[object, ...]:
        defaults = self._defaults[len(args) :]
        if not defaults or any(each is inspect.Parameter.empty for each in defaults):
            expected = format_count(len(self._defaults), "argument", "arguments")
            raise TypeError(f"{self._name} takes {expected}, not {len(args)}")
        return *args, *defaults

    def _prepare(self, queue: Any, *rest: Any) -> tuple[PreparedLaunch, "_Tail"]:
        grid, block, shared, cooperative, *described = rest
        arguments = tuple(argument for argument, _ in described)
        if not (form := self._forms.get(key := (queue.runtime, *arguments))):
            form = self._forms[key] = self._compile(queue.runtime, arguments)
        launch = form.launches.get(queue, grid, block, shared, cooperative or form.cooperative)
        return launch, form.tails.get(tuple(n for _, lengths in described for n in lengths))

    def _compile(self, runtime: Runtime, arguments: tuple[Argument, ...]) -> _Form:
        from warpstore.jit.compilation import build

        runtime.refuse_if_forked()
        built = build(self._dispatcher, arguments, runtime.backend.architecture)
        launches = LaunchCache(LoadedKernel(runtime, self._name, built.compiled))
        return _Form(launches, _Tails(runtime, self._name), built.cooperative)


class _Tail(Container):
    """A ws::detail::python::Tail: the kernel's error record, and the lengths of its arrays."""

    def __init__(self, raiser: Raiser, lengths: Sequence[int]) -> None:
        view = raiser.record.describe() + struct.pack(f"<{len(lengths) + 1}q", *lengths, 0)
        self._view = Lease(view, (), (raiser.record,), False, raiser)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        return self._view

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease:
        return self._view


class _Tails(threading.local):
    """Each thread has its own record, so that one's exception does not fail another's launches."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.get = functools.lru_cache(64)(functools.partial(_Tail, Raiser(runtime, name)))
