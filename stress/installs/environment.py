"""A throw-away virtual environment."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path


class StepError(Exception):
    pass


class Environment:
    def __init__(self, folder: Path, *, uv: bool) -> None:
        venv.create(folder / "venv", symlinks=True)
        self._folder, self._python = folder, str(folder / "venv/bin/python")
        self._pip = ["uv", "pip"] if uv else [sys.executable, "-m", "pip", "--python", self._python]

    def install(self, requirement: str) -> None:
        self._run(*self._pip, "install", requirement)

    def check(self) -> None:
        """Raise StepError if any package's requirements are not met."""
        self._run(*self._pip, "check")

    def packages(self) -> dict[str, str]:
        listed = json.loads(self._run(*self._pip, "list", "--format=json"))
        return {each["name"].lower().replace("_", "-"): each["version"] for each in listed}

    def python(self, *arguments: str) -> None:
        self._run(self._python, "-P", *arguments)

    def _run(self, *command: str) -> str:
        variables = os.environ | {"VIRTUAL_ENV": str(self._folder / "venv"), "PYTHONPATH": ""}
        done = subprocess.run(
            command, cwd=self._folder, env=variables, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise StepError(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        return done.stdout
