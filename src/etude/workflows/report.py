"""`etude report`: finding the runs that a command means, and writing their page."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from etude.errors import InputError
from etude.reporting.html.comparison import comparison_page
from etude.reporting.html.run_page import is_users_file, run_page, write_page
from etude.reporting.html.sweep_page import sweep_page
from etude.reporting.stored_run import StoredRun
from etude.reporting.sweep_results import SweepResults
from etude.runs.sweep_folder import SweepFolder
from etude.utils.files import REPORT, display_path, is_output_folder, is_run_folder, is_sealed
from etude.utils.logging import logger

_RUNS = Path("runs")
_COMPARISON = "comparison.html"
_MAX_DEPTH = 4  # folders between one that is named and its runs


def report(runs: Sequence[Path], output: Path | None) -> Path:
    """Write the report of a run or a sweep, or a comparison of several runs, and return its path.

    A run that was named must be readable. One that was only found in a folder is left out if it is not.
    """
    if output and is_users_file(output):
        problem = "is a folder" if output.is_dir() else "exists, and is not a page as Etude wrote it"
        raise InputError(f"--output: {display_path(output)} {problem}. Name another file.")
    sweep = SweepFolder(runs[0]) if len(runs) == 1 else None
    if sweep and sweep.exists and (results := SweepResults(sweep, sweep.record())).runs:
        page, default_path = sweep_page(results), sweep.report_file
    else:
        page, default_path = _page_of_runs(runs)
    path = (output or default_path).absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(path, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {display_path(path)}: {error.strerror}. Name another file with --output."
        ) from None
    return path


def _page_of_runs(runs: Sequence[Path]) -> tuple[str, Path]:
    """Return the page of one run or of several, and where it goes by default."""
    stored, left_out = [], []
    for path, named in _find_runs(runs).items():
        try:
            stored.append(StoredRun.read(path))
        except (InputError, OSError) as error:
            if named:
                raise InputError(str(error)) from None
            left_out.append(f"{display_path(path)} is left out: {error}")
            logger.warning(left_out[-1])
    if not stored:
        where = ", ".join(map(display_path, runs or [_RUNS]))
        raise InputError(f"There is no run to report on in {where}. Name a run's folder, or train one first.")
    if len(stored) == 1:
        return run_page(stored[0]), stored[0].path / REPORT
    return comparison_page(stored, left_out), _common_folder(runs or [_RUNS]) / _COMPARISON


def _find_runs(given: Sequence[Path]) -> dict[Path, bool]:
    """Return each run once, with whether it was named itself."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in given:
        problem = None if is_run_folder(path) else _why_no_runs(path)
        if problem:
            raise InputError(f"{display_path(path)} {problem}")
    for path in given or [_RUNS]:
        for run in _walk_runs(path, _MAX_DEPTH):
            absolute = Path(os.path.abspath(run))  # noqa: PTH100  Path.absolute would keep `..` as its name
            found.setdefault(run.resolve(), (absolute, run == path))
    return dict(found.values())


def _why_no_runs(path: Path) -> str | None:
    if not path.exists():
        return "does not exist. Name a run's folder, such as one in runs/."
    if run := next(filter(is_run_folder, path.absolute().parents), None):
        return f"is a part of a run. Name the run itself: {display_path(run)}."
    if path.is_file() and not is_sealed(path):  # `runs/*` also names an earlier comparison
        return "is a file. Name a run's folder."
    return None


def _walk_runs(path: Path, depth: int) -> Iterator[Path]:
    if is_run_folder(path):
        yield path
    elif SweepFolder(path).exists:  # among other runs, its winner stands for it
        with suppress(InputError):
            yield from filter(None, [SweepFolder(path).best_path()])
    elif depth and path.is_dir() and not is_output_folder(path):
        for inside in sorted(path.glob("[!.]*")):
            yield from _walk_runs(inside, depth - 1)


def _common_folder(given: Sequence[Path]) -> Path:
    """Return the folder that holds all the runs, or else the working directory."""
    parents = (path if path.is_dir() and not is_run_folder(path) else path / ".." for path in given)
    folders = {parent.resolve() for parent in parents}
    return folders.pop() if len(folders) == 1 else Path()
