"""Decodes the journal's JSON into options and findings."""

import json
from typing import Any, NamedTuple

from warpstore.checker.findings import Access, Finding, Frame, Origin
from warpstore.checker.options import Options
from warpstore.checker.settings import Settings
from warpstore.checker.suppressions import Suppression

# In an event, this check number means the newest open check.
ANY_CHECK = 0


class PublishedCheck(NamedTuple):
    """An open check, as it is published to its owner's descendants."""

    number: int
    thread: int  # the native id of the thread that opened it
    options: Options
    supervises: bool = False
    seed: int | None = None


def parse_checks(text: bytes) -> list[PublishedCheck]:
    offers = [PublishedCheck(*each) for each in json.loads(text)]
    return [each._replace(options=_options(Options(*each.options))) for each in offers]


def parse_finding(fields: dict[str, Any], origin: Origin | None) -> Finding:
    """Undo `dataclasses.asdict`, and record the process unless it is the program's main one."""
    if origin and not origin.is_main:
        fields |= {"pid": origin.pid, "process": origin.name or None}
    fields["accesses"] = tuple(map(_access, fields["accesses"]))
    return Finding(**fields)


def _options(decoded: Options) -> Options:
    return decoded._replace(
        kernels=tuple(decoded.kernels),
        suppress=tuple(Suppression(*each) for each in decoded.suppress),
        settings=Settings(*decoded.settings),
    )


def _access(fields: dict[str, Any]) -> Access:
    fields["block"], fields["thread"] = tuple(fields["block"]), tuple(fields["thread"])
    fields["frames"] = tuple(Frame(**each) for each in fields["frames"])
    return Access(**fields)
