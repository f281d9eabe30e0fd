"""Copying a run to its mirror and back, in an order that can be cut off anywhere.

`Sender` brings a mirror up to date once, `Uploader` is the thread that keeps it so, and `Receiver` fetches a
run from it.
"""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path

from etude.errors import EtudeError, InputError, PausedEarly
from etude.runs import mirror
from etude.runs.checkpoint import Checkpoint, Checkpoints, DamagedCheckpoint
from etude.runs.record import CONFIG_FILE, SUMMARY_FILE, is_run_file, remove_run_files
from etude.runs.run_folder import RunFolder
from etude.utils.files import (
    MANIFEST,
    RECORD_FILE,
    display_path,
    file_digest,
    link_or_copy,
    read_json,
    replace,
    sync,
)
from etude.utils.logging import logger, report_progress
from etude.utils.remote_fs import NotFoundError, RemoteFS

LOOK_SECONDS = 0.5
RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
OUTAGE_SECONDS = 30.0  # at the end, how long a store that fails is tried


class MirrorAheadError(mirror.MirrorError):
    """Another machine took the run further than it is here."""


class Sender:
    """Uploads what a mirror lacks, or has `damaged`. `writer` names this command in the mirror's index."""

    def __init__(self, folder: RunFolder, writer: str, damaged: Collection[str] = ()) -> None:
        self._folder, self._writer, self._damaged = folder, writer, set(damaged)
        self._began = False
        self._sent: set[int] = set()
        self.step: int | None = None  # of the last whole checkpoint that the mirror is known to have

    def send(self, index: mirror.MirrorIndex, check: Callable[[], None]) -> None:
        """Bring the mirror up to date with the run folder. `check` is called between files, and may raise."""
        self._take_over(index)
        with scratch_folder(self._folder) as scratch:
            snapshot = self._snapshot(RunFolder(scratch))
            steps = snapshot.checkpoints.steps()
            paths = filter(Path.is_file, sorted(scratch.rglob("*")))
            files = {path.relative_to(scratch).as_posix(): path for path in paths}
            self._delete_later_checkpoints(index, max(steps, default=-1))
            index.finished &= snapshot.finished

            def send(checksums: Mapping[str, str], sources: Mapping[str, Path] = files) -> None:
                new = [name for name in checksums if self._lacks(index, name, checksums[name])]
                index.claim(new)
                try:
                    for name in new:
                        check()
                        index.upload(sources[name], name, checksums[name])
                        self._damaged.discard(name)
                finally:  # a later attempt need not send those again
                    if any(index.own[name] for name in new):
                        check()
                        index.save()

            def checksums_under(*tops: str) -> dict[str, str]:
                return {n: file_digest(files[n]) for top in tops for n in files if mirror.top_name(n) == top}

            # The logs reach at least as far as any checkpoint, and the best comes before those that name it.
            send(checksums_under(*mirror.SETTINGS, *mirror.log_names(snapshot.record())))
            for step in steps:
                # Without links it has no frozen files, which are too large to copy at each upload.
                checkpoint = Checkpoint(snapshot.checkpoints.at(step).path, self._folder.checkpoints.folder)
                with suppress(DamagedCheckpoint):  # it must not take a sound one's place
                    self._send_checkpoint(index, checkpoint, step, send)
            send(checksums_under(*mirror.result_names(snapshot.record()), SUMMARY_FILE))
            if snapshot.finished != index.finished:
                index.finished = snapshot.finished
                index.save()
        has_newest = bool(steps) and index.is_sound(steps[-1], self._damaged)
        gone = (name for name in index.own if name not in files and not mirror.is_frozen(name))
        wanted = {*steps, *filter(index.is_whole, index.milestones)}
        unwanted = (name for name in gone if mirror.parse_step(name) not in wanted)
        index.delete([name for name in unwanted if has_newest or mirror.parse_step(name) is None])
        index.delete(index.unused_frozen())
        self._update_step(index)

    def _take_over(self, index: mirror.MirrorIndex) -> None:
        """Become the mirror's writer, unless it holds another run or more of this one."""
        record = self._folder.record()
        if index.run is None:
            index.refuse_foreign(mirror.run_names(record))
        elif index.run != mirror.run_id(record):
            raise mirror.MirrorError(index.url, "holds another run. Choose another location.")
        elif self._began and index.writer != self._writer:
            raise mirror.MirrorError(index.url, "has been taken over by another command for this run.")
        self._update_step(index)
        newest_here = max(self._folder.checkpoints.steps(), default=-1)
        if self.step is not None and self.step not in self._sent and self.step > newest_here:
            raise MirrorAheadError(
                index.url, f"is ahead of this machine, at step {self.step:,}, and stays as it is."
            )
        if index.writer != self._writer:
            index.run, index.writer = mirror.run_id(record), self._writer
            index.save()
        self._began = True

    def _snapshot(self, snapshot: RunFolder) -> RunFolder:
        """Copy the run into `snapshot`. Links keep a checkpoint for its upload, even if it is pruned."""
        folder = self._folder
        while True:
            summary = [SUMMARY_FILE] if folder.summary_file.exists() else []
            steps = folder.checkpoints.steps()
            try:
                for step in steps:
                    source, target = folder.checkpoints.at(step), snapshot.checkpoints.at(step)
                    _copy(source.path, target.path, link=True, before_ns=sys.maxsize)
                for name in (*mirror.SETTINGS, *mirror.log_names(folder.record()), *summary):
                    _copy(folder.path / name, snapshot.path / name, link=False)
                for name in mirror.result_names(folder.record()) if snapshot.finished else ():
                    finished = folder.summary_file.stat().st_mtime_ns  # an objective may export any names
                    _copy(folder.path / name, snapshot.path / name, link=True, before_ns=finished)
                if set(steps) <= set(folder.checkpoints.steps()):
                    return snapshot
            except FileNotFoundError:
                if not snapshot.path.is_dir():
                    raise
            shutil.rmtree(snapshot.path)
            snapshot.path.mkdir()

    def _delete_later_checkpoints(self, index: mirror.MirrorIndex, newest: int) -> None:
        """Delete those that the run has gone back from, and that the logs about to be sent do not reach."""
        if any(index.is_sound(step, self._damaged) for step in index.steps() if step <= newest):
            index.delete([name for step in index.steps() if step > newest for name in index.names_in(step)])

    def _send_checkpoint(
        self,
        index: mirror.MirrorIndex,
        checkpoint: Checkpoint,
        step: int,
        send: Callable[[Mapping[str, str], Mapping[str, Path]], None],
    ) -> None:
        manifest, path = mirror.manifest_name(step), checkpoint.path / MANIFEST
        if index.is_sound(step, self._damaged):
            others = any(index.is_sound(other, self._damaged) for other in index.steps() if other != step)
            if not others or not path.is_file() or index.has(manifest, file_digest(path)):
                self._sent.add(step)
                return
        frozen = checkpoint.frozen_files()
        sent = [file for file in frozen if not self._lacks(index, mirror.frozen_name(file), frozen[file])]
        checkpoint.verify(trusted=sent)
        listed = read_json(path)["sha256"] | {MANIFEST: file_digest(path)}
        shared = {mirror.frozen_name(file): file for file in frozen}
        own = {manifest.removesuffix(MANIFEST) + file: file for file in listed if file not in frozen}
        sources = {name: checkpoint.locate(file) for name, file in (shared | own).items()}
        send({name: listed[file] for name, file in shared.items()}, sources)
        index.delete([name for name in index.names_in(step) if name not in own])
        self._sent.add(step)
        index.frozen[step] = list(shared)
        (index.milestones.add if checkpoint.is_milestone else index.milestones.discard)(step)
        send({name: listed[file] for name, file in own.items()}, sources)
        self._update_step(index)

    def _lacks(self, index: mirror.MirrorIndex, name: str, checksum: str) -> bool:
        return name in self._damaged or not index.has(name, checksum)

    def _update_step(self, index: mirror.MirrorIndex) -> None:
        self.step = max((step for step in index.steps() if index.is_sound(step, self._damaged)), default=None)


class Receiver:
    """Fetches a run from its mirror, and notes which objects turn out to be `damaged`."""

    def __init__(self, index: mirror.MirrorIndex) -> None:
        self._index = index
        self.damaged: set[str] = set()

    def fetch_settings(self, scratch: Path) -> RunFolder | None:
        """Fetch the record and the config, which tell which run it is, if the mirror got that far."""
        if not {RECORD_FILE, CONFIG_FILE} <= self._index.own.keys() & self._index.sizes.keys():
            return None
        self._require([RECORD_FILE, CONFIG_FILE], scratch)
        return RunFolder(scratch)

    def restore(self, folder: RunFolder, after: int) -> int | None:
        """Fetch the run, and return its step; or None if the mirror has nothing sound from `after` on."""
        index = self._index
        with scratch_folder(folder) as scratch:
            self._require(self._names_under(*mirror.SETTINGS), scratch)
            arrived = RunFolder(scratch)
            arrived.tokenizer.mkdir(exist_ok=True)  # that of a speech model is empty
            record, own = arrived.record(), mirror.run_names(folder.record()) if folder.exists else []
            logs, results = mirror.log_names(record), [*mirror.result_names(record), SUMMARY_FILE]
            for name in mirror.run_names(record):
                if name not in own and (folder.path / name).exists():
                    raise InputError(
                        f"{display_path(folder.path / name)} is in the way, and Etude did not write it. "
                        "Choose another out."
                    )
            steps = [step for step in index.steps() if self._fetch_checkpoint(step, arrived.checkpoints)]
            if not steps or steps[-1] < after:
                return None
            for name in self._names_under(*logs):
                if not self._fetch(name, scratch):
                    logger.warning(f"{index.url}/{name} is missing or damaged, and is left out.")
            finished = index.finished and steps[-1] == index.steps()[-1]
            if finished and not all(self._fetch(name, scratch) for name in self._names_under(*results)):
                logger.warning(f"the model in {index.url} is damaged, and will be written again.")
                finished = False
            # Cut off anywhere in this order, the folder is behind the mirror, and is restored again.
            checkpoints = sorted({name for step in steps for name in index.frozen.get(step, ())})
            checkpoints += [f"checkpoints/step-{step}" for step in steps]
            for path in scratch.rglob("*"):
                sync(path)
            for name in (*mirror.SETTINGS, *logs, *checkpoints, *(results if finished else ())):
                if (scratch / name).exists():
                    (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
                    if (scratch / name).is_dir():
                        remove_run_files(folder.path / name)
                    replace(scratch / name, folder.path / name)
        return steps[-1]

    def _fetch_checkpoint(self, step: int, into: Checkpoints) -> bool:
        """Fetch and verify a checkpoint, and return whether it is intact."""
        index, scratch, checkpoint = self._index, into.folder.parent, into.at(step)
        is_sound = index.is_sound(step, self.damaged)
        missing = [name for name in index.needed_by(step) if not (scratch / name).exists()]
        with suppress(DamagedCheckpoint):
            if is_sound and all(self._fetch(name, scratch) for name in missing):
                frozen, fetched = checkpoint.frozen_files(), index.frozen.get(step, [])
                names = {mirror.frozen_name(file): checksum for file, checksum in frozen.items()}
                if all(name in fetched and index.has(name, checksum) for name, checksum in names.items()):
                    checkpoint.verify(trusted=frozen)  # those were checked as they came
                    into.link_frozen(frozen, checkpoint.path)
                    return True
        self.damaged.update(index.names_in(step))
        logger.warning(f"{index.url}/checkpoints/step-{step} is damaged or incomplete, and is passed over.")
        return False

    def _names_under(self, *tops: str) -> list[str]:
        """Return the names under these top-level ones, except any that are claimed but not yet written."""
        own, there = self._index.own, self._index.sizes
        return [name for name in own if mirror.top_name(name) in tops and (own[name] or name in there)]

    def _require(self, names: list[str], scratch: Path) -> None:
        for name in names:
            if not self._fetch(name, scratch):
                raise mirror.MirrorError(self._index.url, f"has a damaged {name}. Choose another location.")

    def _fetch(self, name: str, scratch: Path) -> bool:
        """Return whether an object came intact. One with no checksum was being replaced: it is old or new."""
        entry = self._index.own[name]
        report_progress(f"Fetching {self._index.url}", 0, 0)
        with suppress(NotFoundError):
            path = self._index.download(name, scratch)
            if entry is None or file_digest(path) == entry[0]:
                return True
            path.unlink()
        self.damaged.add(name)
        return False


class _Stopped(Exception):
    """The command has ended."""


class Uploader:
    """The thread that keeps a mirror up to date. It polls the run folder, so training never waits for it."""

    def __init__(self, url: str, folder: RunFolder, sender: Sender, outage: str = "") -> None:
        self._url, self._folder, self._sender = url, folder, sender
        self._failure, self._is_up_to_date, self._stopped = outage, False, False
        self._ending = threading.Event()
        self._remote: RemoteFS | None = None
        self._context = copy_context()  # in which a signal cancels the work
        run = partial(copy_context().run, self._run)
        self._thread = threading.Thread(target=run, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Send what is left for at most this long, and say how the mirror stands."""
        deadline = time.monotonic() + seconds
        self._ending.set()
        try:
            interruptible = self._is_undisturbed()  # after a signal, this upload is the point of the pause
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(0.1)
                if interruptible and not self._is_undisturbed():
                    break
        finally:
            self._stopped, step = True, self._sender.step
            if self._is_up_to_date:
                logger.info(f"The mirror at {self._url} is up to date")
            else:
                has = "no checkpoint is known to be there" if step is None else f"it has step {step:,}"
                logger.warning(
                    f"the mirror at {self._url} is behind {self._folder}: {has}. "
                    "The same command, on this machine, catches it up."
                )

    def _is_undisturbed(self) -> bool:
        """Show progress, and return whether no signal has come."""
        with suppress(PausedEarly):
            self._context.run(report_progress, f"Uploading to {self._url}", 0, 0)
            return True
        return False

    def _run(self) -> None:
        sent, delay, give_up = None, RETRY_SECONDS, None
        with suppress(_Stopped):
            while True:
                last, state = self._ending.is_set(), self._list_checkpoints()
                if state == sent and not last:
                    self._ending.wait(LOOK_SECONDS)
                    continue
                failure = self._try_to_send()
                if failure is None or isinstance(failure, MirrorAheadError):
                    sent, delay = state, RETRY_SECONDS
                    if last:
                        self._is_up_to_date = failure is None
                        return
                elif not last:
                    self._ending.wait(delay)
                    delay = min(2 * delay, LONGEST_RETRY_SECONDS)
                else:
                    give_up = give_up or time.monotonic() + OUTAGE_SECONDS
                    if isinstance(failure, mirror.MirrorError) or time.monotonic() >= give_up:
                        return
                    time.sleep(RETRY_SECONDS)

    def _list_checkpoints(self) -> list[tuple[int, int]]:
        checkpoints, state = self._folder.checkpoints, []
        with suppress(OSError):  # one was pruned just now
            for step in checkpoints.steps():
                state.append((step, checkpoints.at(step).path.stat().st_mtime_ns))
        return state

    def _try_to_send(self) -> Exception | None:
        try:
            self._raise_if_stopped()
            self._remote = self._remote or RemoteFS(self._url)
            self._sender.send(mirror.MirrorIndex(self._remote), self._raise_if_stopped)
        except (EtudeError, OSError) as error:
            self._raise_if_stopped()
            self._remote = None  # its connection may be dead
            if isinstance(error, mirror.MirrorError) and self._failure != str(error):
                logger.warning(str(error))
            elif not self._failure:
                logger.warning(f"the mirror is falling behind, and will be tried again: {error}")
            self._failure = str(error)
            return error
        if self._failure:
            logger.info(f"The mirror at {self._url} has caught up")
        self._failure = ""
        return None

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise _Stopped


@contextmanager
def scratch_folder(folder: RunFolder) -> Iterator[Path]:
    """Yield an empty folder on the run's own disk, so that files can be linked and moved."""
    scratch = folder.path / ".etude-mirror"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _copy(source: Path, target: Path, link: bool, before_ns: int = 0) -> None:
    """Copy a file, or those of a folder that have Etude's names or were there at `before_ns`."""
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        name = path.relative_to(source).as_posix()
        is_own = path == source or is_run_file(source, name)
        if path.is_file() and (is_own or path.stat().st_mtime_ns <= before_ns):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (link_or_copy if link else shutil.copyfile)(path, target / name)
