"""Formats a report as text for a terminal."""

from collections.abc import Iterator, Sequence

from warpstore.checker.findings import SINGLE_ACCESS_KINDS, Access, Finding, Origin
from warpstore.ptx.names import abbreviate
from warpstore.sizes import format_count

_LONGEST_SOURCE = 200


def render(findings: Sequence[Finding], gaps: Sequence[str], launches: int, suppressed: int) -> str:
    lines = [line for finding in findings for line in (*_describe(finding), "")]
    lines += dict.fromkeys(f"incomplete: {abbreviate(gap)}" for gap in gaps)
    lines.append(summary(findings, gaps, launches, suppressed))
    return "\n".join(map(printable, lines))


def summary(
    findings: Sequence[Finding], gaps: Sequence[str], launches: int, suppressed: int
) -> str:
    errors = sum(finding.severity == "error" for finding in findings)
    tallies = (errors, "error", "errors"), (len(findings) - errors, "warning", "warnings")
    found = " and ".join(format_count(*tally) for tally in tallies if tally[0]) or "no races found"
    parts = [
        f"{found} in {format_count(launches, 'launch', 'launches')}"
        if launches
        else "nothing checked"
    ]
    if suppressed:
        parts.append(f"{suppressed:,} suppressed")
    if gaps:
        parts.append("the check is incomplete")
    return "; ".join(parts)


def headline(finding: Finding) -> str:
    places = dict.fromkeys(f"{access.file}:{access.line}" for access in finding.accesses)
    return f"{finding.kind} at {' and '.join(places)}{in_process(_origin(finding))}"


def in_process(origin: Origin | None) -> str:
    """Return " in process ..." for a message, or "" for the program's main process."""
    return f" in {origin}" if origin and not origin.is_main else ""


def printable(line: str) -> str:
    """Escape control characters, so that the user's names and source cannot control a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def _describe(finding: Finding) -> Iterator[str]:
    kernel = abbreviate(finding.kernel)
    yield f"{finding.severity}: {finding.kind} in {finding.space} memory, kernel {kernel}"
    facts = [*_location(finding), f"seen {format_count(finding.count, 'time', 'times')}"]
    if finding.seed is not None:
        facts.append(f"first with seed {finding.seed}")
    yield f"  {', '.join(facts)}{in_process(_origin(finding))}"
    for access in finding.accesses[: 1 if finding.kind in SINGLE_ACCESS_KINDS else 2]:
        yield from _describe_access(access)
    yield f"  fix: {finding.fix}"


def _origin(finding: Finding) -> Origin | None:
    return None if finding.pid is None else Origin(finding.pid, finding.process or "")


def _location(finding: Finding) -> Iterator[str]:
    if finding.buffer is not None:
        yield finding.buffer
    if finding.offset is not None:
        named = finding.buffer is not None
        yield f"byte {finding.offset}" if named else f"address {finding.offset:#x}"


def _describe_access(access: Access) -> Iterator[str]:
    who = f"block {access.block}, thread {access.thread}"
    yield f"  {access.op} at {access.file}:{access.line} by {who}"
    if access.source:
        yield f"      {_source(access.source)}"
    relation = "inside"
    for frame in access.frames:
        if (frame.file, frame.line) == (access.file, access.line):
            relation = "inlined at"
        else:
            yield f"    {relation} {frame.file}:{frame.line}  {_source(frame.source)}".rstrip()


def _source(line: str) -> str:
    line = line.strip().replace("\t", " ")
    return line if len(line) <= _LONGEST_SOURCE else f"{line[:_LONGEST_SOURCE]}..."
