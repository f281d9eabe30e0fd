"""Running one side of a comparison, and describing the machine."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    stdout: str
    seconds: float
    peak_bytes: int


def measure(*arguments: object) -> Measured:
    """Run Python with these arguments. The peak is the process's maximum resident size."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{arguments} failed:\n{stderr.read()}")
        return Measured(stdout.read(), seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def machine() -> str:
    details = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {name[1] if name else platform.processor()}; {versions}"
