"""Compiled kernels and their launches."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from warpstore.backends.protocol import Dim3, Event, Function, Launch, Stream
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.ptx import parser, tree
from warpstore.runtime import observer
from warpstore.runtime.arguments import Arguments, Container
from warpstore.runtime.variables import Variables, load_alone

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_BLOCK_THREADS = 1024

# It packs the arguments, and gives the memory that the kernel may reach.
Bind = Callable[[Arguments], Sequence[observer.Span]]


class Kernel:
    """A kernel that is ready to run. Get one from Device.compile or Device.load_ptx."""

    def __init__(
        self, device: Device, name: str, compiled: Compiled, variables: Variables | None = None
    ) -> None:
        """`variables` are those of a module that other kernels come from too."""
        self._device = device
        self._name = name
        self._compiled = compiled
        if variables is None:
            self._function, self._storage = load_alone(device._runtime, compiled)
        else:
            self._function = variables.load(parser.parse(compiled.ptx), compiled.entry)
            self._storage = variables

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: object,
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
    ) -> None:
        """Queue the kernel. `shared` is the dynamic shared memory of a block, in bytes."""
        self._launch(grid, block, self._binder(args, stream), shared, stream, cooperative)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        """`kernel[grid, block, stream, shared](...)`, as in Numba. The last two are optional."""
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError("a launch is kernel[grid, block](...), with a stream and shared bytes")
        options = dict(zip(("stream", "shared"), configuration[2:], strict=False))
        return functools.partial(self.launch, *configuration[:2], **options)

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError(f"a kernel needs a grid and a block: {self._name}[grid, block](...)")

    def __repr__(self) -> str:
        return f"Kernel({self._name!r}, device={self._device.name!r})"

    def _binder(self, args: Sequence[object], stream: object) -> Bind:
        def prepare() -> None:
            for each in args:
                if isinstance(each, Container):
                    each._prepare(self._device._stream(stream))

        def bind(bound: Arguments) -> Sequence[observer.Span]:
            prepare()  # again, since another thread may have launched before this one got the lock
            bound.bind(self._name, self._compiled.parameters, args)
            return bound.spans

        prepare()
        return bind

    def _launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        bind: Bind,
        shared: int,
        stream: object,
        cooperative: bool,
        seed: int | None = None,
    ) -> None:
        grid, block = _extent(grid, "grid", _LARGEST_GRID), _extent(block, "block", _LARGEST_BLOCK)
        if math.prod(block) > _MOST_BLOCK_THREADS:
            raise ValueError(f"a block has at most {_MOST_BLOCK_THREADS} threads, not {block}")
        if not 0 <= (shared := operator.index(shared)) < 2**31:
            raise ValueError(f"a block cannot have {shared} bytes of shared memory")
        runtime = self._device._runtime
        handle = self._device._stream(stream)
        with contextlib.ExitStack() as afterwards, runtime.lock:
            runtime.raise_errors()
            bound = Arguments(runtime, handle)
            spans = bind(bound)
            if runtime.backend.is_emulated:  # the bytes of a view may be among the arguments
                lent = runtime.lent_among(bound.packed)
                bound.resources += (each for each in lent if each not in bound.resources)
            pollers = sorted(
                {each for resource in bound.resources for each in resource.begin_launch()}
            )
            seed = self._device._seed if seed is None else seed
            launch = Launch(grid, block, bound.packed, shared, handle, cooperative, seed, pollers)
            request = observer.Request(self, launch, spans)
            start = afterwards.enter_context(observer.intercept(request))
            event = runtime.launch(start, handle, (self, bound.keep_alive), bound.resources)
            for buffer in bound.buffers:
                buffer._last_use[handle] = event

    def _launch_unchecked(
        self, blocks: int, threads: int, packed: Sequence[bytes], stream: Stream, keep_alive: object
    ) -> Event:
        """For the package's own copies. No hook sees it, and it raises no other kernel's error."""
        launch = Launch((blocks, 1, 1), (threads, 1, 1), packed, stream=stream)
        start = functools.partial(self._function.launch, launch)
        return self._device._runtime.launch(start, stream, (self, keep_alive), ())

    def _variant(self, module: tree.Module) -> Function:
        """A rewritten form of this kernel, which uses this one's variables while this one lives."""
        return self._storage.load(module, self._compiled.entry)

    def _variables(self) -> dict[str, observer.Span]:
        """The module's global variables, by their names in the PTX."""
        return self._storage.spans


def _extent(given: Any, what: str, largest: Dim3) -> Dim3:
    if type(given) is int and 1 <= given <= largest[0]:  # the usual case, in a tenth of the time
        return given, 1, 1
    try:
        sizes = [operator.index(n) for n in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise TypeError(f"a {what} is an integer or up to three of them, not {given!r}") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a {what} has one to three dimensions, not {len(sizes)}")
    x, y, z = (*sizes, 1, 1)[:3]
    if not all(1 <= size <= limit for size, limit in zip((x, y, z), largest, strict=True)):
        raise ValueError(f"a {what} must be between (1, 1, 1) and {largest}, not {(x, y, z)}")
    return x, y, z
