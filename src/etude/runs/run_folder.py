"""A run folder: its files, and the lock that keeps it to one command at a time."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from etude.config.recipes import config_yaml, find_moved_data
from etude.config.schema import Config
from etude.config.settings import with_settings
from etude.data.text.tokenizer import Tokenizer
from etude.errors import InputError
from etude.runs.checkpoint import Checkpoints
from etude.runs.record import (
    CONFIG_FILE,
    DETAILS_FILE,
    LOCK_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    RunRecord,
    lock_folder,
    read_record,
    read_run_config,
    read_summary,
    remove_run_files,
)
from etude.utils import files
from etude.utils.summary import Summary


class RunFolder:
    """The paths of a run's files, and the ways to create, read and reopen them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / CONFIG_FILE
        self.metrics_file = path / METRICS_FILE
        self.details_file = path / DETAILS_FILE
        self.history_file = path / files.HISTORY_FILE
        self.report_file = path / files.REPORT
        self.summary_file = path / SUMMARY_FILE
        self.predictions_file = path / files.PREDICTIONS
        self.micro_batch_size_file = path / files.MEMORY_FILE
        self.split_file = path / files.SPLIT_FILE
        self.tensorboard = path / "tensorboard"
        self.tokenizer = path / "tokenizer"
        self.model = path / "model"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def __str__(self) -> str:
        return files.display_path(self.path)

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run."""
        return files.is_run_folder(self.path)

    @property
    def begun(self) -> bool:
        """Whether it holds anything worth keeping: the tokenizer, which is written last, or checkpoints."""
        return self.exists and (self.tokenizer.is_dir() or self.checkpoints.folder.is_dir())

    def record(self) -> RunRecord:
        """Read what identifies the run."""
        return read_record(self.path)

    def config(self) -> Config:
        """Read the run's config, with the data where it is now if it has moved together with the run."""
        config, run = read_run_config(self.path), self.path.absolute()
        moved = find_moved_data(config, run.parents[1] if (run / files.MANIFEST).exists() else run)
        return with_settings(config, moved) if moved else config

    def summary(self) -> Summary | None:
        """Read how the run ended, or return None if it has not."""
        return read_summary(self.path)

    @property
    def finished(self) -> bool:
        """Whether the run's summary says that it trained to its end."""
        summary = self.summary() if self.begun else None
        return summary is not None and summary.status == "finished"

    def write_summary(self, summary: Summary) -> None:
        """Write `summary.json`, with the metrics at its top level."""
        values = asdict(summary)
        metrics = values.pop("metrics")
        more = {name: values.pop(name) for name in ("verdict", "spreads", "details")}
        files.write_json(
            self.summary_file, files.to_json_safe(values | metrics | {k: v for k, v in more.items() if v})
        )

    def write_config(self, config: Config) -> None:
        """Write `config.yaml`."""
        # A stored pause would stop every later run of this file at the same place.
        train = config.train.model_copy(update={"stop_at": None, "max_minutes": None})
        files.write_text(self.config_file, config_yaml(config.model_copy(update={"train": train})))

    def create(self, record: RunRecord, config: Config, tokenizer: Tokenizer, split: Path) -> None:
        """Start a run here, in place of any earlier one. Files that Etude did not write stay."""
        self.refuse_foreign_files(record.exports)
        for path in self._current_paths():
            remove_run_files(path)
        files.write_json(self.path / files.RECORD_FILE, asdict(record))
        self.write_config(config)
        with files.atomic_file(self.split_file) as scratch:
            shutil.copyfile(split, scratch)
        with files.atomic_folder(self.tokenizer) as folder:
            files.write_files(folder, tokenizer.files())

    def delete(self) -> None:
        """Delete the run. Files that Etude did not write stay, and with them the folder."""
        for path in (*self._current_paths(), self.path / files.RECORD_FILE, self.path / LOCK_FILE):
            remove_run_files(path)
        with suppress(OSError):
            self.path.rmdir()

    def refuse_foreign_files(self, exports: list[str]) -> None:
        """Raise if a run with these exports would replace something that Etude did not write."""
        if (self.path / files.SWEEP_FILE).exists():
            raise InputError(f"{self} holds a sweep. Choose another out.")
        ours = self._current_paths()
        for path in self._own_paths(exports):
            if path.exists() and path not in ours and path != self.report_file:  # that one moves aside
                name = files.display_path(path)
                raise InputError(f"{name} is in the way, and Etude did not write it. Choose another out.")

    def own_files(self) -> dict[str, str]:
        """Return the text of the config and the record, with which a copied checkpoint can be branched."""
        return {
            name: (self.path / name).read_text(encoding="utf-8") for name in (CONFIG_FILE, files.RECORD_FILE)
        }

    def would_replace(self, path: Path) -> bool:
        """Return whether starting a run here deletes `path`, or the model that it stands for."""
        own, path = self._current_paths(), path.resolve()
        return any(path == self.path.resolve() or path.is_relative_to(each.resolve()) for each in own)

    def reopen(self, step: int) -> None:
        """Clear away all that came after the checkpoint at `step`."""
        files.remove(self.summary_file)
        files.remove_partial_files(self.path)
        files.remove_partial_files(self.checkpoints.folder)
        for later in self.checkpoints.steps():
            if later > step:
                remove_run_files(self.checkpoints.at(later).path)
        self.checkpoints.prune_frozen()

    def start_writer(self, write: Callable[[], None]) -> threading.Thread:
        """Start a thread that writes into the folder, and that `locked` will wait for."""
        thread = threading.Thread(target=write, name=self._writer_name, daemon=True)
        thread.start()
        return thread

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock for the block.

        In a process that outlives its commands, such as a notebook, an interrupted one may still be saving.
        """
        for thread in threading.enumerate():
            if thread.name == self._writer_name and thread.is_alive():
                thread.join()
        with lock_folder(self.path, files.RECORD_FILE):
            yield

    @property
    def _writer_name(self) -> str:
        return f"save {os.path.realpath(self.path)}"

    def _current_paths(self) -> list[Path]:
        return self._own_paths(self.record().exports) if self.exists else []

    def _own_paths(self, exports: list[str]) -> list[Path]:
        """Return the run's paths. Deleted in this order, the rest is a sound run until it is not `begun`."""
        models = [self.path / name for name in exports if is_export(name)]
        state = [self.summary_file, *models, self.checkpoints.folder, self.tokenizer, self.split_file]
        logs = [self.metrics_file, self.details_file, self.history_file]
        return [
            *state,
            self.config_file,
            *logs,
            self.report_file,
            self.micro_batch_size_file,
            self.tensorboard,
        ]


def is_export(name: str) -> bool:
    """Return whether Etude could have made this entry of a record, which may come from anywhere."""
    return name.isidentifier() or name == files.PREDICTIONS
