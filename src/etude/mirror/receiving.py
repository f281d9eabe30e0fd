"""Bringing a run from its mirror into the run folder."""

from pathlib import Path

from etude.digests import file_digest
from etude.engine.checkpoint import Checkpoints, DamagedCheckpoint
from etude.engine.own_files import clear
from etude.engine.run_folder import RunFolder
from etude.engine.run_record import CONFIG_FILE, SUMMARY_FILE
from etude.errors import InputError
from etude.files import replace, shown, sync
from etude.markers import RECORD_FILE
from etude.mirror.contents import (
    SETTINGS,
    Contents,
    MirrorError,
    all_of,
    logs_of,
    results_of,
    top_of,
)
from etude.mirror.sending import scratch_in
from etude.observer import Observer
from etude.stores import Missing


class Receiver:
    def __init__(self, contents: Contents, observer: Observer) -> None:
        self._contents, self._observer = contents, observer
        self.damaged: set[str] = set()

    def description(self, scratch: Path) -> RunFolder | None:
        """Enough of the mirror's run to tell which it is. None if it did not get that far."""
        if not {RECORD_FILE, CONFIG_FILE} <= self._contents.own.keys() & self._contents.sizes.keys():
            return None
        self._require([RECORD_FILE, CONFIG_FILE], scratch)
        return RunFolder(scratch)

    def restore(self, folder: RunFolder, after: int) -> int | None:
        """The step that the folder has then. None if the mirror has nothing sound from `after` on."""
        contents = self._contents
        with scratch_in(folder) as scratch:
            self._require(self._names_under(*SETTINGS), scratch)
            arrived = RunFolder(scratch)
            arrived.tokenizer.mkdir(exist_ok=True)  # that of a speech model is empty
            record, own = arrived.record(), all_of(folder.record()) if folder.exists else []
            logs, results = logs_of(record), [*results_of(record), SUMMARY_FILE]
            for name in all_of(record):
                if name not in own and (folder.path / name).exists():
                    raise InputError(
                        f"{shown(folder.path / name)} is in the way, and Etude did not write it. "
                        "Choose another out."
                    )
            steps = [step for step in contents.steps() if self._checkpoint(step, arrived.checkpoints)]
            if not steps or steps[-1] < after:
                return None
            for name in self._names_under(*logs):
                if not self._fetch(name, scratch):
                    self._observer.warn(f"{contents.address}/{name} is missing or damaged, and is left out.")
            finished = contents.finished and steps[-1] == contents.steps()[-1]
            if finished and not all(self._fetch(name, scratch) for name in self._names_under(*results)):
                self._observer.warn(f"the model in {contents.address} is damaged, and will be written again.")
                finished = False
            # Cut off anywhere in this order, the folder is behind the mirror, and is restored again.
            checkpoints = [f"checkpoints/step-{step}" for step in steps]
            for path in scratch.rglob("*"):
                sync(path)
            for name in (*SETTINGS, *logs, *checkpoints, *results * finished):
                if (scratch / name).exists():
                    (folder.path / name).parent.mkdir(exist_ok=True)
                    if (scratch / name).is_dir():
                        clear(folder.path / name)
                    replace(scratch / name, folder.path / name)
        return steps[-1]

    def _checkpoint(self, step: int, into: Checkpoints) -> bool:
        contents, names = self._contents, self._contents.names_in(step)
        try:
            if contents.is_whole(step) and all(self._fetch(name, into.folder.parent) for name in names):
                return bool(into.at(step).verified())
        except DamagedCheckpoint:
            pass
        self.damaged.update(names)
        self._observer.warn(
            f"{contents.address}/checkpoints/step-{step} is damaged or incomplete, and is passed over."
        )
        return False

    def _names_under(self, *tops: str) -> list[str]:
        """A name that was claimed may not have been written yet."""
        own, there = self._contents.own, self._contents.sizes
        return [name for name in own if top_of(name) in tops and (own[name] or name in there)]

    def _require(self, names: list[str], scratch: Path) -> None:
        for name in names:
            if not self._fetch(name, scratch):
                raise MirrorError(self._contents.address, f"has a damaged {name}. Choose another address.")

    def _fetch(self, name: str, scratch: Path) -> bool:
        """One without a checksum was being replaced, and is its old self or its new."""
        entry = self._contents.own[name]
        self._observer.working(f"Fetching {self._contents.address}", 0, 0)
        try:
            path = self._contents.download(name, scratch)
            if entry is None or file_digest(path) == entry[0]:
                return True
            path.unlink()
        except Missing:
            pass
        self.damaged.add(name)
        return False
