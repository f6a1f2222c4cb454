"""One line of `warpstore doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str = ""  # empty if all is well
    fatal: bool = False  # true if kernels cannot run on the chosen device
