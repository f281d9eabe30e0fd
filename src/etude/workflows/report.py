"""`report`: finding the runs that a command means, and where their page goes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from etude.errors import InputError
from etude.reporting.html.comparison import comparison_page
from etude.reporting.html.run_page import is_users_file, run_page, write_page
from etude.reporting.stored_run import StoredRun
from etude.utils.files import REPORT, display_path, is_output_folder, is_run_folder, is_sealed
from etude.utils.logging import logger

_RUNS = Path("runs")
_COMPARISON = "comparison.html"
_DEEPEST = 4  # folders between one that is named and its runs


def report(runs: Sequence[Path], output: Path | None) -> Path:
    """A run that was named must be readable. One that was found in a folder may be left out."""
    if output and is_users_file(output):
        problem = "is a folder" if output.is_dir() else "exists, and is not a page as Etude wrote it"
        raise InputError(f"--output: {display_path(output)} {problem}. Name another file.")
    read, left_out = [], []
    for path, named in _found(runs).items():
        try:
            read.append(StoredRun.read(path))
        except (InputError, OSError) as error:
            if named:
                raise InputError(str(error)) from None
            left_out.append(f"{display_path(path)} is left out: {error}")
            logger.warning(left_out[-1])
    if not read:
        where = ", ".join(map(display_path, runs or [_RUNS]))
        raise InputError(f"There is no run to report on in {where}. Name a run's folder, or train one first.")
    if len(read) == 1:
        page, usual = run_page(read[0]), read[0].path / REPORT
    else:
        page, usual = comparison_page(read, left_out), _folder_for(runs or [_RUNS]) / _COMPARISON
    path = (output or usual).absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(path, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {display_path(path)}: {error.strerror}. Name another file with --output."
        ) from None
    return path


def _found(given: Sequence[Path]) -> dict[Path, bool]:
    """Each run once, and whether it was named itself."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in given:
        if not is_run_folder(path) and (problem := _not_a_place_for_runs(path)):
            raise InputError(f"{display_path(path)} {problem}")
    for path in given or [_RUNS]:
        for run in _runs_in(path, _DEEPEST):
            found.setdefault(run.resolve(), (Path(os.path.abspath(run)), run == path))  # noqa: PTH100  `..` is no name
    return dict(found.values())


def _not_a_place_for_runs(path: Path) -> str | None:
    if not path.exists():
        return "does not exist. Name a run's folder, such as one in runs/."
    if run := next(filter(is_run_folder, path.absolute().parents), None):
        return f"is a part of a run. Name the run itself: {display_path(run)}."
    if path.is_file() and not is_sealed(path):  # `runs/*` also names an earlier comparison
        return "is a file. Name a run's folder."
    return None


def _runs_in(path: Path, depth: int) -> Iterator[Path]:
    if is_run_folder(path):
        yield path
    elif depth and path.is_dir() and not is_output_folder(path):
        for inside in sorted(path.glob("[!.]*")):
            yield from _runs_in(inside, depth - 1)


def _folder_for(given: Sequence[Path]) -> Path:
    """The one that holds all the runs, or else the working directory."""
    folders = {
        (path if path.is_dir() and not is_run_folder(path) else path / "..").resolve() for path in given
    }
    return folders.pop() if len(folders) == 1 else Path()
