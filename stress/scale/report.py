"""Formats the table that the scale test prints."""

from stress.scale.steps import Row

_MIB = 1 << 20
_MIN_BYTES = 16 * _MIB  # below this, a ratio would be noise
_LINE = "{:29}{:29}{:>6}{:>10}{:>7}{:>10}{:>10}{:>7}{:>10}{:>7}"

HEADING = _LINE.format(
    "step", "size", "need", "seconds", "", "host MiB", "added", "", "GPU MiB", ""
).rstrip()
LEGEND = (
    "Ratios are to the usual size, and `need` is that of the work. `host` is the process's peak of "
    "anonymous memory, sampled, so without the OS cache; `added` is how much of it came during the "
    "step. `GPU` is the peak of warpstore's pool. Each step is one verified trial."
)


def line(row: Row, usual: Row | None) -> str:
    need = seconds = added = gpu = ""
    if usual:
        need, seconds = _ratio(row.need, usual.need), _ratio(row.seconds, usual.seconds)
        if row.added_host_bytes >= _MIN_BYTES:
            added = _ratio(row.added_host_bytes, max(usual.added_host_bytes, _MIN_BYTES))
        gpu = _ratio(row.gpu_bytes, usual.gpu_bytes)
    return _LINE.format(
        *(row.name, row.work, need, f"{row.seconds:.4f}", seconds),
        *(_mib(row.host_bytes), _mib(row.added_host_bytes), added, _mib(row.gpu_bytes), gpu),
    ).rstrip()


def _ratio(value: float | None, usual: float | None) -> str:
    return f"{value / usual:.1f}x" if value and usual else ""


def _mib(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / _MIB:,.0f}"
