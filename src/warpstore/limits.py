"""The cores and memory that this process may use, given its affinity, cgroups and sibling ranks."""

import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"  # only srun sets it, so a batch script counts as alone
_TORCHRUN_RANKS = "LOCAL_WORLD_SIZE"
# The environment variables in which launchers give the number of ranks on this node.
_RANK_COUNTS = (
    _SLURM_TASKS,
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    _TORCHRUN_RANKS,
)
_MEMORY_COUNTERS = (  # of memory.stat, in cgroup v1 and v2
    ("total_rss", "anon"),
    ("total_shmem", "shmem"),
    ("total_mapped_file", "file_mapped"),
)
_CGROUP_MOUNT = re.compile(r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$")


def usable_cores() -> int:
    """Count the cores that this process can keep busy without taking another rank's.

    The ranks divide what their launcher has. A rank's own affinity or quota is not divided again.
    """
    quotas = _cpu_quotas("self")
    shares = [len(os.sched_getaffinity(0)), *quotas.values()]
    task_share = math.inf
    for launcher, ranks, is_nested in _launchers():
        theirs = _cpu_quotas(str(launcher))
        common = [quota for folder, quota in quotas.items() if folder in theirs]
        shares.append(min([_cores_of(launcher), *common]) / ranks)
        if is_nested:
            shares.append(task_share / ranks)
        else:
            task_share = min(task_share, shares[-1])
    return max(math.floor(min(shares)), 1)


def memory_bytes() -> int:
    """Estimate how many bytes the OS cache can hold, within the limits of all enclosing cgroups."""
    available = _meminfo("MemAvailable") or _physical_memory()
    return min([available, *(limit for _, limit in _limited_cgroups(int(time.monotonic())))])


@functools.lru_cache(maxsize=1)
def _limited_cgroups(second: int) -> list[tuple[Path, int]]:
    """Read the cgroups' limits, at most once a second: a data set has thousands of files."""
    found = []
    for folder in _cgroups("self", "memory"):
        # In cgroup v1, this includes the ancestors that a container cannot see.
        statistics = _read(folder / "memory.stat")
        limits = [*map(int, re.findall(r"hierarchical_memory_limit (\d+)", statistics))]
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(_read(folder / name))
        if limits:
            found.append((folder, min(limits)))
    return found


def room_to_pin(pinned: int) -> int:
    """Return how many more bytes of the OS cache a process that has `pinned` so many may pin.

    It may have half of what the cache can hold. Pinned pages are mapped, so the bound on all mapped
    pages covers other processes too, and counts a file that they share once.
    """
    return min(
        min(size // 2 - pinned, size * 3 // 4 - mapped) for size, mapped in _os_cache_sizes()
    )


def must_unpin(pinned: int) -> bool:
    """Return whether other uses of memory have grown so far that pinned pages should go."""
    return any(pinned > size * 3 // 4 for size, _ in _recent_sizes(int(time.monotonic())))


@functools.lru_cache(maxsize=1)
def _recent_sizes(second: int) -> list[tuple[int, int]]:
    return list(_os_cache_sizes())


def _os_cache_sizes() -> Iterator[tuple[int, int]]:
    """Yield what the OS cache can hold and what of it is mapped, in all and in each cgroup."""
    mapped = max(_meminfo("Mapped") - _meminfo("Shmem"), 0)
    yield _meminfo("MemAvailable") or _physical_memory(), mapped
    for folder, limit in _limited_cgroups(int(time.monotonic())):
        counts = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
        anonymous, shared, mapped = (
            int(counts.get(in_v1, counts.get(in_v2, 0))) for in_v1, in_v2 in _MEMORY_COUNTERS
        )
        yield limit - anonymous - shared, max(mapped - shared, 0)


def memory_and_swap() -> int:
    """Return the size of physical memory plus swap, in bytes."""
    return _physical_memory() + _meminfo("SwapTotal")


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _meminfo(field: str) -> int:
    return sum(
        1024 * int(n) for n in re.findall(rf"(?m)^{field}: *(\d+)", _read(_PROC / "meminfo"))
    )


def _launchers() -> Iterator[tuple[int, int, bool]]:
    """Yield the pid of each launcher of this process, its ranks on this node, and if it is nested.

    A nested launcher is run by each task of an earlier one, as torchrun is in `srun torchrun`.
    """
    seen = {0, 1}  # a script may copy one launcher's count into another's variable
    for variable in _RANK_COUNTS:
        ranks = _rank_count(variable)
        is_torchrun = variable == _TORCHRUN_RANKS and "TORCHELASTIC_RUN_ID" in os.environ
        if ranks not in seen or (is_torchrun and ranks):
            seen.add(ranks)
            yield _ancestor_without(variable), ranks, variable == _TORCHRUN_RANKS
    # torch.multiprocessing.spawn sets no variable, but its ranks all have one command line.
    if (module := sys.modules.get("multiprocessing")) and module.parent_process():
        parent, own = os.getppid(), _command("self")
        lists = (_PROC / str(parent)).glob("task/*/children")
        siblings = [pid for each in lists for pid in _read(each).split() if _command(pid) == own]
        yield parent, max(len(siblings), 1), True


def _rank_count(variable: str) -> int:
    text = os.environ.get(variable, "")
    if variable != _SLURM_TASKS:
        return max(_numbers(text), default=0)
    # `srun --pty` leaves one task running. Its own steps inherit the variable, but no terminal.
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0):
        return 0
    node = max(_numbers(os.environ.get("SLURM_NODEID", "")), default=0)
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):  # such as "4(x2),3"
        if (node := node - int(repeats or 1)) < 0:
            return int(tasks)
    return 0


def _ancestor_without(variable: str) -> int:
    """Find the process that set a variable, past any wrapper scripts that inherited it."""
    pid = os.getppid()
    while f"\0{variable}=" in "\0" + _read(_PROC / str(pid) / "environ"):
        status = _read(_PROC / str(pid) / "status")
        pid = max(map(int, re.findall(r"PPid:\s*(\d+)", status)), default=0)
    return pid


def _command(pid: str) -> str:
    return re.sub(r"\d+", "", _read(_PROC / pid / "cmdline"))


def _cores_of(launcher: int) -> int:
    # Slurm's own daemon may have more cores than the job, or just a few that are reserved for it.
    own, counts = len(os.sched_getaffinity(0)), _numbers(os.environ.get("SLURM_CPUS_ON_NODE", ""))
    with contextlib.suppress(OSError):
        if (cores := len(os.sched_getaffinity(launcher))) >= own:
            counts.append(cores)
    return min(counts, default=own)


def _cpu_quotas(pid: str) -> dict[Path, float]:
    """Map each cgroup that limits a process's CPU time to that limit, in cores."""
    quotas = {}
    for folder in _cgroups(pid, "cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match _numbers(" ".join(_read(folder / name) for name in names)):
            case [quota, period]:
                quotas[folder] = quota / period
    return quotas


def _cgroups(pid: str, controller: str) -> Iterator[Path]:
    """Yield the directories of a process's cgroup and its visible ancestors, in v1 and v2."""
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)", _read(_PROC / pid / "cgroup")):
        if controllers and controller not in controllers.split(","):
            continue
        own = PurePosixPath(path)
        for root, mount, kind, options in _cgroup_mounts(_PROC / "self/mountinfo"):
            if controller in options.split(",") if controllers else kind == "cgroup2":
                # A container may mount only its own part of the tree.
                below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount, each) for each in (below, *below.parents))


@functools.cache
def _cgroup_mounts(mountinfo: Path) -> list[list[str]]:
    """Return each mount's root, mount point, type and options, with octal escapes decoded."""
    return [
        [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in fields]
        for fields in _CGROUP_MOUNT.findall(_read(mountinfo))
    ]


def _numbers(text: str) -> list[int]:
    """Return the positive integers in `text`, which skips the "max" and -1 that mean no limit."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word)]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
