"""The command line of the install test."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from stress.installs.environment import Environment, StepError

_PROJECT = Path(__file__).parents[2]
_SMOKE_TEST = Path(__file__).with_name("smoke.py")
_RELEASES = ["none", *(f"2.{minor}" for minor in range(9, 17)), "newest"]


def main() -> int:
    options = (parser := _parser()).parse_args()
    if options.uv and not shutil.which("uv"):
        parser.error("uv is not on PATH")
    failed = False
    for release in options.releases or _RELEASES:
        for first in (
            ["warpstore"] if release == "none" else options.first or ["torch", "warpstore"]
        ):
            with tempfile.TemporaryDirectory(prefix="warpstore-install-") as folder:
                try:
                    result = _install_and_test(
                        Environment(Path(folder), uv=options.uv), release, first
                    )
                except StepError as error:
                    failed, result = True, f"FAILED: {error}"
            print(f"torch {release}, {first} installed first: {result}", flush=True)
    return int(failed)


def _install_and_test(environment: Environment, release: str, first: str) -> str:
    """Return the versions that were installed. Raise StepError if any step fails."""
    ours = f"{_PROJECT}[jit]" if release == "none" else f"{_PROJECT}[jit,pyg]"
    torch = "torch" if release == "newest" else f"torch=={release}.*"
    if first == "torch":
        environment.install(torch)
        before = environment.packages()
        environment.install(ours)
        if changed := before.items() - environment.packages().items():
            raise StepError(f"installing warpstore replaced {sorted(changed)}")
    else:
        environment.install(f"{_PROJECT}[jit]")
        if release != "none":
            environment.install(torch)
            environment.install(ours)
    environment.check()
    for order in ["never"] if release == "none" else ["before", "after"]:
        environment.python(str(_SMOKE_TEST), order)
    environment.python("-m", "warpstore", "doctor")
    shown = "torch", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-nvjitlink", "nvidia-cuda-cccl"
    found = environment.packages()
    return "passed with " + ", ".join(f"{name} {found[name]}" for name in shown if name in found)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m stress.installs",
        description="Install warpstore and PyTorch in new environments, in both orders, and run "
        "kernels with PyTorch imported before and after. Each environment takes about 7 GB.",
    )
    add = parser.add_argument
    add("releases", nargs="*", metavar="RELEASE", help="such as 2.10, newest or none; all of them")
    add("--first", action="append", choices=["torch", "warpstore"], help="only this install order")
    add("--uv", action="store_true", help="install with uv, which is much faster than pip")
    return parser


if __name__ == "__main__":
    sys.exit(main())
