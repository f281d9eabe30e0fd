"""`make gpu-check`: run every test marked `gpu` within a time limit, and write one file of results.

The tests run in worker processes, since a fault on a GPU often takes its process with it, hangs it, or leaves
its CUDA context unusable. A worker that ends is replaced. This process imports only the standard library, so
it can also report that Etude or PyTorch does not import.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FAILURES = ("failed", "crashed", "timed out")
EXIT_STATUSES = {"passed": 0, "failed": 1, "incomplete": 3}
_NEEDS_MORE_GPUS = re.compile(r"needs \d+ GPUs")
_STACK_DUMP = re.compile(r"Fatal Python error|Timeout \(")
_MAX_WORKERS = 12  # each has a CUDA context, and they share one card
_POLL_SECONDS = 0.1
_LOG_CHARACTERS = 12_000


@dataclass
class Check:
    """The result of one test."""

    status: str = "not run"  # or running, passed, skipped, cut short, or one of `FAILURES`
    seconds: float | None = None
    detail: str = ""  # a traceback, or the reason for a skip

    @property
    def needs_more_gpus(self) -> bool:
        return self.status == "skipped" and _NEEDS_MORE_GPUS.fullmatch(self.detail) is not None


class Results:
    """All the results so far. Their file is replaced whole, so it is true whenever this process is killed."""

    def __init__(self, path: Path, pytest_arguments: Sequence[str]) -> None:
        self.checks: dict[str, Check] = {}
        self.machine: dict[str, Any] = {"python": platform.python_version(), "packages": _package_versions()}
        self.ended: str | None = None  # why nothing more is being run
        self._path, self._arguments, self._began = path, list(pytest_arguments), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def verdict(self) -> str:
        """Passed, failed or incomplete. To pass, every test that these GPUs allow must have passed."""
        possible = [check.status for check in self.checks.values() if not check.needs_more_gpus]
        if any(status in FAILURES for status in possible):
            return "failed"
        return "passed" if set(possible) == {"passed"} else "incomplete"

    @property
    def counts(self) -> Counter[str]:
        return Counter(
            "skipped for want of more GPUs" if check.needs_more_gpus else check.status
            for check in self.checks.values()
        )

    def write(self) -> None:
        """Write the results file, with the failures first."""
        failures_first = sorted(
            self.checks.items(), key=lambda item: (item[1].status not in FAILURES, item[1].status == "passed")
        )
        content = {
            "verdict": self.verdict,
            "counts": self.counts,
            "ended": self.ended or "not yet, or it was killed",
            "seconds": round(self.seconds, 1),
            "pytest_arguments": self._arguments,
            "machine": self.machine,
            "checks": {name: asdict(check) for name, check in failures_first},
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        scratch = self._path.with_name(f".{self._path.name}.partial")
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        scratch.replace(self._path)


class Worker:
    """A pytest process that takes one test after another: see `gpu_check_worker`."""

    def __init__(self, folder: Path, claims: Path, arguments: Sequence[str], test_seconds: float) -> None:
        folder.mkdir()
        self._events, self._log = folder / "events.jsonl", folder / "log"
        self._events.touch()
        self._test_seconds, self._events_read, self._last_event = test_seconds, 0, time.monotonic()
        self._test: str | None = None
        self.took_a_test = False
        command = [sys.executable, "-m", "pytest", "-p", "tools.gpu_check_worker", "-p", "no:cacheprovider"]
        command += ["-q", "--tb=short", "-m", "gpu", f"--basetemp={folder / 'tests'}"]
        command += [f"--check-events={self._events}", f"--check-claims={claims}"]
        # Shortly before it would be killed, pytest logs where each thread is.
        command += ["-o", f"faulthandler_timeout={0.9 * test_seconds}", *arguments]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=_worker_environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self, results: Results) -> bool:
        """Record the worker's reports, kill it if it hangs, and return whether it is still running."""
        status = self._process.poll()  # before the events are read, or its last ones might be missed
        self._read_events(results)
        if status is None and time.monotonic() - self._last_event < self._test_seconds:
            return True
        self._kill()
        if status is None:
            self._record_failure(results, "timed out", f"No result after {self._test_seconds:g} seconds.")
        else:
            self._record_failure(results, "crashed", f"The process ended with status {status}.")
        return False

    def stop(self, results: Results) -> None:
        """Kill the worker, and record its current test as cut short."""
        self._kill()
        self._read_events(results)
        if self._test is not None:
            results.checks[self._test] = Check("cut short", round(time.monotonic() - self._last_event, 1))

    def _read_events(self, results: Results) -> None:
        lines = self._events.read_text(encoding="utf-8").split("\n")[self._events_read : -1]
        for event in map(json.loads, lines):
            if "collected" in event:
                results.machine |= event["machine"]
                for name in event["collected"]:
                    results.checks.setdefault(name, Check())
            else:
                name = event.pop("test")
                results.checks[name] = check = Check(**event)
                self._test = name if check.status == "running" else None
                self.took_a_test |= check.status == "running"
                if check.status in FAILURES:
                    print(f"{check.status}: {name}", flush=True)
        if lines:
            self._events_read, self._last_event = self._events_read + len(lines), time.monotonic()
            results.write()

    def _record_failure(self, results: Results, status: str, cause: str) -> None:
        """Fail the test that was running, or pytest's start if the worker has reported nothing."""
        name = self._test if self._events_read else "starting pytest"
        if name is not None:
            log = self._log.read_text(encoding="utf-8", errors="replace")
            stacks = _STACK_DUMP.search(log)  # which begin with the innermost calls
            log = log[stacks.start() :][:_LOG_CHARACTERS] if stacks else log[-_LOG_CHARACTERS:]
            seconds = round(time.monotonic() - self._last_event, 1)
            results.checks[name] = Check(status, seconds, f"{cause}\n{log}")
            results.write()
            print(f"{status}: {name}", flush=True)

    def _kill(self) -> None:
        """Kill the worker and all that its tests started. One that is stuck in the driver may never end."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)


def run_checks(options: argparse.Namespace, results: Results, scratch: Path) -> None:
    """Keep workers going until the tests or the time run out, or a signal comes."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: setattr(results, "ended", signal.Signals(number).name))
    arguments = [*map(str, options.tests or _files_with_gpu_tests()), *options.pytest_arguments]
    claims = scratch / "claims"
    claims.mkdir()

    def new_worker() -> Worker:
        folder = scratch / f"worker-{len(list(scratch.iterdir()))}"
        return Worker(folder, claims, arguments, options.test_seconds)

    workers = [new_worker() for _ in range(options.workers)]
    try:
        while workers and results.ended is None:
            time.sleep(_POLL_SECONDS)
            for worker in [worker for worker in workers if not worker.poll(results)]:
                workers.remove(worker)
                # After one that never got as far as a test, the next would fare no better.
                if worker.took_a_test and results.counts["not run"]:
                    workers.append(new_worker())
            if results.seconds > options.seconds:
                results.ended = f"at the limit of {options.seconds:g} seconds"
    finally:
        for worker in workers:
            worker.stop(results)
        results.ended = results.ended or "with no test left that could be started"
        results.write()


def _files_with_gpu_tests() -> list[Path]:
    """Find the files with GPU tests. The others take time to collect, and need other packages."""
    marked = re.compile(r"^\s*(@|pytestmark = )pytest\.mark\.gpu", re.MULTILINE)
    return [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if marked.search(path.read_text("utf-8"))
    ]


def _worker_environment() -> dict[str, str]:
    """Return an environment in which the checkout's source runs, whether or not Etude is installed."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the workers already fill the cores
    }


def _package_versions() -> dict[str, str]:
    """Return the installed versions of Etude's requirements, and of those that only some checks have."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    versions = {}
    for requirement in (*project["dependencies"], *extras["speech"], *extras["test"], "triton"):
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu-check.json", help="the file of results")
    add("--seconds", type=float, default=450, help="the limit for everything")
    add("--test-seconds", type=float, default=240, help="the limit for one test")
    add("--workers", type=int, default=min(_MAX_WORKERS, os.cpu_count() or 1), help="tests at a time")
    add("--tests", type=Path, nargs="+", help="test files; by default, all that have tests marked gpu")
    add("pytest_arguments", nargs="*", help="after --, for pytest: -k EXPRESSION, say, or -p PLUGIN")
    return parser.parse_args()


def main() -> int:
    """Run the checks, print a summary, and return the exit status."""
    options = _parse_options()
    results = Results(options.output, options.pytest_arguments)
    results.write()
    with tempfile.TemporaryDirectory(prefix="etude-gpu-check-", ignore_cleanup_errors=True) as scratch:
        run_checks(options, results, Path(scratch))
    for reason, count in Counter(c.detail for c in results.checks.values() if c.status == "skipped").items():
        print(f"skipped {count}: {reason}")
    if missing := [name for name, version in results.machine["packages"].items() if version == "missing"]:
        print(f"Not installed: {', '.join(missing)}")
    counts = ", ".join(f"{count} {status}" for status, count in results.counts.items()) or "no tests"
    devices = ", ".join(results.machine.get("gpus", ())) or "no GPU"
    print(f"{results.verdict.upper()} on {devices}, after {results.seconds:.0f} s: {counts}")
    print(f"The results are in {options.output}")
    return EXIT_STATUSES[results.verdict]


if __name__ == "__main__":
    sys.exit(main())
