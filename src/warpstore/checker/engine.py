"""Runs one checked launch: instruments the kernel, waits for it, and analyses the result."""

import functools
import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from warpstore.backends.protocol import Launch
from warpstore.checker import layout, proven_launches
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.arena import MBARRIERS
from warpstore.checker.budget import MAX_BYTES, budget
from warpstore.checker.failures import first_line
from warpstore.checker.findings import Finding
from warpstore.checker.layout import Note, Packing
from warpstore.checker.memory.launch import GuardedLaunch
from warpstore.checker.placement import Placement, placements
from warpstore.checker.repeats import Repeats
from warpstore.checker.settings import MIN_MEMORY, Settings
from warpstore.checker.suppressions import Suppression
from warpstore.checker.variants import Variant, variant_for
from warpstore.checker.workspace import Workspace
from warpstore.errors import CapacityError, CompileError, KernelError, UnsupportedInstructionError
from warpstore.runtime.observer import Request

# Spin before sleeping: the GPU idles until the wait returns, and a sleep can outlast a kernel.
_SPIN_SECONDS = 3e-3
_NEED_ANALYSIS = {Note.RACES, Note.SUSPECTS, Note.CONTESTED}
_MORE_MEMORY = "raise the memory option or the granularity, or check a smaller launch"
_GAPS = {
    Note.SUSPECT_LOST: f"the log of synchronisation filled up; {_MORE_MEMORY}",
    Note.SHADOW_FULL: f"the shadow memory filled up; {_MORE_MEMORY}",
    Note.CLOCK_FULL: "a thread synchronised more often than its clock can count",
    Note.PAIRS_FULL: f"there are races between more than {layout.PAIRS} pairs of instructions",
    Note.SHARED_OUT_OF_BOUNDS: "an access lay past the end of shared memory",
    Note.LANE_EXITED: "a word was written after lanes had read it and exited before a __syncwarp",
    Note.MBARRIERS_FULL: f"a block has more than {MBARRIERS} mbarriers, or its cluster too many",
    Note.LIFETIME_UNJUDGED: "only atomics may ensure that a block runs when a peer uses its memory",
    Note.PRODUCTS_LOST: "a write follows too many wgmma that may be in flight to tell if it races",
    Note.ARRAYS_FULL: f"it used more than {layout.ARRAYS} arrays, or one past 16 TiB",
}

# Workspaces of kernels that never finished. They are never freed, since those may still write.
_abandoned: list[object] = []


@contextmanager
def checked_launch(
    request: Request,
    settings: Settings,
    on_result: Callable[[Sequence[Finding], Sequence[str]], None],
    repeats: Repeats,
    suppress: tuple[Suppression, ...],
) -> Iterator[Callable[[], None]]:
    """Yield the call that starts the checked kernel, and wait for the kernel as the block ends.

    `on_result` gets the findings and the gaps, even if the kernel fails. A launch that is proven
    clean, or is in `repeats`, runs unchanged, and is waited for only if it could pass the timeout.
    An access to global memory whose overrun is in `suppress` is reported, and not skipped.
    """
    if proven_launches.includes(request, settings):
        yield functools.partial(request.start_unchanged, request.launch)
        on_result([], [])
        return
    repeat, remember = repeats.look_up(request, settings)
    run = _CheckedLaunch(request, settings, suppress)
    try:
        yield run.start_unchanged if repeat else run.start
        may_time_out = settings.timeout and (not repeat or repeat.may_hang)
        if may_time_out or not (repeat or run.proof):
            run.wait()
    except BaseException as error:
        if run.started:
            # The kernel's own failure is the one to raise.
            try:
                on_result(*run.analyze(error))
            finally:
                raise
        run.discard()
        raise
    findings, gaps = (repeat.findings, []) if repeat else run.analyze(None)
    if run.proof:
        proven_launches.add(request, settings, *run.proof)
    if not gaps:
        remember(findings)
    on_result(findings, gaps)


class _CheckedLaunch:
    def __init__(
        self, request: Request, settings: Settings, suppress: tuple[Suppression, ...]
    ) -> None:
        self._request, self._settings = request, settings
        self._runtime = request.kernel.runtime
        self._queue = self._runtime.queue(request.launch.stream)
        self._gaps: list[str] = []
        self._checked: tuple[Variant, Packing, Workspace] | None = None
        self._guards = GuardedLaunch(request, self._queue, suppress)
        self._deadline = math.inf
        self.started = False
        # Its program and pointers, if it has no race, stays in bounds and cannot trap.
        self.proof: tuple[Program, Collection[Root]] | None = None

    def start(self) -> None:
        """Start the kernel. One that cannot be checked runs unchanged, and leaves a gap."""
        try:
            if self._start_checked():
                return
        except (CompileError, CapacityError, ValueError) as error:
            self.discard()
            self._gaps.append(f"it ran unchecked: {' '.join(str(error).split())}")
        self._launch(self._guards.alone(), self._request.launch)

    def discard(self) -> None:
        """Let go of what was prepared for a kernel that did not start."""
        if self._checked:
            self._checked[2].discard()
        self._checked, self.started = None, False

    def start_unchanged(self) -> None:
        self._launch(self._request.start_unchanged, self._request.launch)

    def wait(self) -> None:
        event = self._queue.record_outside_graphs()
        spin = min(_SPIN_SECONDS, self._deadline - time.monotonic())
        if not self._runtime.wait([event], self._deadline, spin_seconds=spin):
            raise KernelError(
                f"kernel {self._request.kernel.name} timed out after {self._settings.timeout:g} "
                "s, and holds the GPU until this process ends"
            )

    def analyze(self, error: BaseException | None) -> tuple[list[Finding], list[str]]:
        """Return the findings and the gaps, and release the workspace. `error` ended the kernel."""
        findings: list[Finding] = []
        finished, gaps = error is None, self._gaps + self._guards.gaps
        if isinstance(error, UnsupportedInstructionError):
            gaps.append(f"warpstore cannot run it: {_what_is_lacking(error)}")
        elif not finished:
            gaps.append("it did not run to its end")
        if self._checked:
            variant, packing, workspace = self._checked
            if notes := workspace.notes():
                gaps += _gaps_of(notes)
            if notes & _NEED_ANALYSIS:
                from warpstore.checker.postmortem import analyze

                checked = variant.plan, packing, workspace
                findings, more = analyze(self._request, self._settings, *checked, finished)
                gaps += more
            if finished or self._runtime.backend.is_emulated:
                workspace.release()
            else:
                _abandoned.append(self._checked)
        findings += self._guards.findings(findings, finished)
        return findings, [f"{self._request.kernel.name}: {gap}" for gap in gaps]

    def _start_checked(self) -> bool:
        """Start the instrumented kernel. Return False if it is to run unchanged."""
        request, launch = self._request, self._request.launch
        variant, allocations = variant_for(request, self._settings)
        plan = variant.plan
        self._guards.prepare(plan.program)
        self._gaps += variant.gaps
        if plan.is_empty:
            if self._guards.is_proven and not (self._gaps or plan.program.may_trap):
                self.proof = plan.program, self._guards.pointers
            return False
        (function, packing, shared, *_), workspace = self._fit(variant, allocations)
        self._checked = variant, packing, workspace
        config = workspace.config(plan, allocations, packing, shared, launch.shared)
        changed = launch._replace(
            parameters=[*launch.parameters, config], shared=shared.dynamic_bytes
        )
        self._launch(functools.partial(self._guards.launch, function, shared.state_bytes), changed)
        return True

    def _fit(self, variant: Variant, allocations: list[range]) -> tuple[Placement, Workspace]:
        """Return the fastest placement for which the device has room, with its workspace."""
        for placement in placements(self._request, variant, self._guards.plan):
            try:
                return placement, self._workspace(variant.plan, allocations, placement)
            except CapacityError as error:
                full = error
        raise full

    def _workspace(self, plan: Plan, allocations: list[range], placement: Placement) -> Workspace:
        """Allocate the workspace, halving the memory limit until the device has room."""
        launch, memory = self._request.launch, self._settings.memory
        sizes, known = tuple(map(len, allocations)), placement.budgets
        while True:
            if not (planned := known.get((sizes, memory))):
                threads = math.prod(launch.grid) * math.prod(launch.block)
                planned = budget(plan, threads, sizes, placement.shared, placement.arena, memory)
                known.clear()
                known[sizes, memory] = planned
            try:
                return Workspace(self._queue, planned)
            except CapacityError:
                if (memory := (memory or MAX_BYTES) // 2) < MIN_MEMORY:
                    raise

    def _launch(self, run: Callable[[Launch], None], launch: Launch) -> None:
        if self._settings.timeout:
            self._deadline = time.monotonic() + self._settings.timeout
            launch = launch._replace(deadline=self._deadline)
        try:
            self.started = True
            run(launch)
        except ValueError:
            self.started = False
            raise


def _gaps_of(notes: set[Note]) -> list[str]:
    if {Note.CONTESTED, Note.ACCESS_LOST} <= notes:
        notes = notes | {Note.SUSPECT_LOST}
    if Note.SUBSUMPTION_UNSOUND not in notes:
        notes = notes - {Note.LANE_EXITED}
    return [gap for note, gap in _GAPS.items() if note in notes]


def _what_is_lacking(error: UnsupportedInstructionError) -> str:
    """Return the error's first line, without the kernel's mangled name."""
    return re.sub(r"^kernel .*?: ", "", first_line(error))
