"""Runs the memory guards of one launch, with the race hooks or alone."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

from warpstore.backends.protocol import Function, Launch
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.failures import first_line
from warpstore.checker.findings import Finding
from warpstore.checker.memory import area, layout, regions, shadows
from warpstore.checker.memory.accesses import Accesses
from warpstore.checker.memory.plan import GuardPlan, Planner
from warpstore.checker.memory.rewriter import GuardRewriter
from warpstore.checker.suppressions import Suppression
from warpstore.errors import CapacityError, CompileError
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.observer import Request, Span
from warpstore.runtime.queue import Queue

_REGISTER_FILE = 65536
# The limits on registers to try, if the guards have left a kernel too large for its launch.
_REGISTER_LIMITS = (None, 168, 128, 96, 80, 64, 48, 32)


class _KernelCache:
    def __init__(self, program: Program) -> None:
        self.lock = threading.Lock()
        self.planner = functools.cache(functools.partial(Planner, Accesses(program)))


_caches = weakref.WeakKeyDictionary[LoadedKernel, _KernelCache]()
# What kernels that never finished may still write. It is never freed.
_abandoned: list[object] = []


class GuardedLaunch:
    """Call `prepare`, then `launch` or the result of `alone`, and at the end `findings`.

    Attributes:
        plan: The guards that the kernel needs, or None.
        gaps: Why it did not get them.
        is_proven: Whether it needs none because every access is known to stay in bounds.
    """

    def __init__(self, request: Request, queue: Queue, suppress: tuple[Suppression, ...]) -> None:
        self._request, self._queue, self._suppress = request, queue, suppress
        self._bounds: dict[Root, Span] = {}
        self._shadows: dict[Root, tuple[shadows.Shadow, int]] = {}
        self._area: area.Area | None = None
        self._is_prepared = False
        self.plan: GuardPlan | None = None
        self.gaps: list[str] = []
        self.is_proven = False

    @property
    def pointers(self) -> Collection[Root]:
        return self._bounds.keys()

    def prepare(self, program: Program) -> None:
        request = self._request
        cache = _caches.get(request.kernel) or _caches.setdefault(
            request.kernel, _KernelCache(program)
        )
        self._bounds = regions.bounds_of(request, program.provenance.roots)
        with cache.lock:
            planner = cache.planner(tuple(self._bounds), request.reach.is_complete)
            if shadows.is_watching():
                if planner.writes_unseen:
                    shadows.forget()
                self._shadows = shadows.find(self._queue, self._bounds)
            shadowed = frozenset(self._shadows)
            self.plan = planner.plan(request.launch, self._bounds, shadowed, self._suppress)
        self._is_prepared, self.is_proven = True, planner.sees_all and not self.plan

    def alone(self) -> Callable[[Launch], None]:
        """Return the call that starts the kernel with no race hooks, and unchanged if it can be."""
        if self.plan:
            try:
                return functools.partial(self.launch, self._function(self.plan), 0)
            except (CompileError, CapacityError) as error:
                self.gaps.append(f"its bounds were not checked: {first_line(error)}")
        if self.plan or not self._is_prepared:
            shadows.forget()
        return self._request.start_unchanged

    def launch(self, function: Function, state_bytes: int, launch: Launch) -> None:
        """Start a function that was rewritten by `plan`.

        The last `state_bytes` of its dynamic shared memory stay last, after the shadow.
        """
        if plan := self.plan:
            self._area = self._area or area.acquire(self._queue, plan.slots)
            place = self._area.table_on_device if plan.looks_up else self._area.table_on_host
            table = place(self._queue, regions.table_of(self._request))
            shared, before = self._with_shadow(plan, function, launch), _aligned(launch.shared)
            offset, nbytes = before - state_bytes, max(shared - before, 0)
            own = self._request.launch.shared
            parameter = layout.HEADER.pack(self._area.address, table, own, offset, nbytes)
            for root in plan.pointers:
                start, size, _ = self._bounds[root]
                bias = self._shadows[root][1] if root in self._shadows else 0
                parameter += layout.BOUNDS.pack(start, start + size, bias)
            parameters = [*launch.parameters, parameter]
            launch = launch._replace(parameters=parameters, shared=shared)
        function.launch(launch)

    def findings(self, races: Sequence[Finding], finished: bool) -> list[Finding]:
        """Return what the guards found, given the launch's races, and release their memory."""
        if not self._area or not self.plan:
            return []
        readable = finished or self._queue.runtime.backend.is_emulated
        examples = self._area.take_examples(self._queue, readable)
        if readable:
            area.release(self._queue, self._area)
        else:
            _abandoned.append((self._area, self._shadows))
        if not finished or any(slot % len(layout.Event) == layout.Event.STRAY for slot in examples):
            shadows.forget()
        if not examples:
            return []
        from warpstore.checker.memory.describe import Describer

        return Describer(self._request, self.plan, self._bounds).findings(examples, races)

    def _function(self, plan: GuardPlan) -> Function:
        """Return the kernel with only guards, in few enough registers for the launch."""
        kernel, launch = self._request.kernel, self._request.launch
        threads, is_emulated = math.prod(launch.block), kernel.runtime.backend.is_emulated
        for limit in _REGISTER_LIMITS[: 1 if is_emulated else None]:
            if limit and limit * threads > _REGISTER_FILE:
                continue
            with plan.lock:
                if limit not in plan.functions:
                    module = GuardRewriter(plan, is_emulated).alone(limit)
                    plan.functions[limit] = kernel.variant(module)
                function = plan.functions[limit]
            if threads <= function.most_threads and (
                not launch.cooperative
                or function.resident_blocks(threads, launch.shared) >= math.prod(launch.grid)
            ):
                return function
        raise CapacityError("the launch has no room for the guards")

    def _with_shadow(self, plan: GuardPlan, function: Function, launch: Launch) -> int:
        """Return a block's dynamic shared bytes with their shadow, or without if it has no room."""
        if not plan.shadowed:
            return launch.shared
        own = self._request.launch.shared
        total = _aligned(launch.shared) + _aligned(plan.shared_shadow_bytes(own))
        resident = functools.partial(function.resident_blocks, math.prod(launch.block))
        # Blocks that were all resident may wait for each other, and so must still be.
        fits = total <= function.most_shared and not (
            resident(total) < math.prod(launch.grid) <= resident(launch.shared)
        )
        return total if fits else launch.shared


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16
