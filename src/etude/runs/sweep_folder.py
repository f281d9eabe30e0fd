"""A sweep's folder: the record of its trials, from which a killed sweep continues, beside their runs.

This imports no PyTorch, since the report uses it.
"""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from etude.config.search_space import SearchSpace
from etude.config.settings import validate_stored
from etude.errors import InputError
from etude.runs.record import SUMMARY_FILE, remove_run_files
from etude.utils import files
from etude.utils.metrics import Direction, to_cost

FORMAT = 1
DEFAULTS = "defaults"  # the trial that sets none of the swept keys
_TRIAL_NAME = re.compile(rf"{DEFAULTS}|trial-\d+")


@dataclass
class Trial:
    """One setting of the swept keys, and how far its run has come."""

    name: str  # of its folder
    settings: dict[str, Any]
    # One that `failed` is tried again by the next command, since the cause may have been that command's.
    status: Literal["waiting", "stopped", "finished", "diverged", "failed"] = "waiting"
    # For each rung that it has reached, the step and its best validation score so far. A finished run has
    # reached them all.
    scores: list[tuple[int, float]] = field(default_factory=list)
    reason: str | None = None  # why it diverged or failed

    @property
    def score(self) -> float | None:
        """Its best validation score, as far as it ran."""
        return self.scores[-1][1] if self.scores else None

    def is_midway_at(self, rung: int) -> bool:
        """Return whether it has reached a rung, and had steps left there."""
        has_ended = self.status == "finished" and self.scores[rung] == self.scores[-1]
        return len(self.scores) > rung and not has_ended


@dataclass
class SweepRecord:
    """What identifies a sweep, and all that it has drawn and decided."""

    identity: dict[str, Any]  # as that of a run, without the swept keys
    space: SearchSpace
    prune: bool
    trials: list[Trial] = field(default_factory=list)
    metric: str | None = None  # by which trials are ranked, once the first has shown it
    direction: Direction = "lower"
    best: str | None = None  # the winner's name, once all trials are done
    format: int = FORMAT

    def cost(self, score: float) -> float:
        """Return a score on a scale on which lower is better."""
        return to_cost(score, self.direction)

    def find(self, name: str | None) -> Trial | None:
        """Return the trial of that name, if there is one."""
        return next((trial for trial in self.trials if trial.name == name), None)


class SweepFolder:
    """The paths of a sweep's files, and the ways to read and write them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / files.SWEEP_FILE
        self.summary_file = path / SUMMARY_FILE
        self.report_file = path / files.REPORT

    def __str__(self) -> str:
        return files.display_path(self.path)

    @property
    def exists(self) -> bool:
        """Whether the folder holds a sweep."""
        return self.record_file.is_file()

    def run_path(self, trial: Trial) -> Path:
        """Return the path of a trial's run folder."""
        return self.path / trial.name

    def record(self) -> SweepRecord:
        """Read the record."""
        values, where = files.read_json(self.record_file), files.display_path(self.record_file)
        if isinstance(values.get("format"), int) and values["format"] > FORMAT:
            raise InputError(f"{self} was written by a later Etude. Upgrade to open it.")
        record: SweepRecord = validate_stored(SweepRecord, values, where, InputError)
        if not all(_TRIAL_NAME.fullmatch(trial.name) for trial in record.trials):
            raise InputError(f"{where} names a trial outside its folder.")
        return record

    def best_path(self) -> Path | None:
        """Return the winner's run folder, or None until there is a winner."""
        record = self.record()
        best = record.find(record.best)
        return self.run_path(best) if best else None

    def write_record(self, record: SweepRecord) -> None:
        """Write the record, atomically."""
        files.write_json(self.record_file, asdict(record))

    def refuse_foreign_files(self) -> None:
        """Raise if a new sweep here would replace something that is no part of a sweep."""
        if files.is_run_folder(self.path):
            raise InputError(
                f"{self} holds a run, and a sweep needs a folder of its own. Choose another out."
            )
        own = {trial.name for trial in self.record().trials} | {SUMMARY_FILE} if self.exists else set()
        for path in sorted(self.path.glob("*")):
            if (path.name == SUMMARY_FILE or _TRIAL_NAME.fullmatch(path.name)) and path.name not in own:
                raise InputError(f"{files.display_path(path)} is in the way of a sweep. Choose another out.")

    def clear(self, delete_run: Callable[[Path], None]) -> None:
        """Delete the sweep's summary, report and runs, and last its record."""
        record = self.record()
        files.remove(self.summary_file)
        remove_run_files(self.report_file)
        # So that a kill meanwhile leaves no scores on record for runs that are gone.
        self.write_record(SweepRecord({}, {}, False, [Trial(trial.name, {}) for trial in record.trials]))
        for trial in record.trials:
            delete_run(self.run_path(trial))
        files.remove(self.record_file)
