"""Running one side of a comparison, and describing the machine."""

import multiprocessing
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple


class Measured(NamedTuple):
    stdout: str
    seconds: float


def measure(*arguments: object) -> Measured:
    """Run Python with these arguments."""
    started = time.perf_counter()
    ended = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{arguments} failed:\n{ended.stderr}")
    return Measured(ended.stdout, time.perf_counter() - started)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function elsewhere to keep this process small, since a child's peak memory starts at ours."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(maximum_resident_size: int) -> int:
    return maximum_resident_size * (1 if sys.platform == "darwin" else 1024)


def machine() -> str:
    details = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {name[1] if name else platform.processor()}; {versions}"
