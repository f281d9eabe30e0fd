"""Bringing a run from its mirror into the run folder.

Bringing a mirror level with the run folder, in an order that can be cut off anywhere.

The thread that keeps a mirror level. It watches the run folder, so training never waits for it.
"""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path

from etude.errors import EtudeError, InputError, PausedEarly
from etude.runs.checkpoint import Checkpoint, Checkpoints, DamagedCheckpoint
from etude.runs.mirror import (
    SETTINGS,
    MirrorError,
    MirrorIndex,
    log_names,
    manifest_name,
    parse_step,
    result_names,
    run_id,
    run_names,
    top_name,
)
from etude.runs.record import CONFIG_FILE, SUMMARY_FILE, is_run_file, remove_run_files
from etude.runs.run_folder import RunFolder
from etude.utils.files import MANIFEST, RECORD_FILE, display_path, file_digest, read_json, replace, sync
from etude.utils.logging import logger, report_progress
from etude.utils.remote_fs import NotFoundError, RemoteFS


class MirrorAheadError(MirrorError):
    """Another machine took the run further than it is here."""


@contextmanager
def scratch_folder(folder: RunFolder) -> Iterator[Path]:
    """On the run's own disk, so that files can be linked and moved."""
    scratch = folder.path / ".etude-mirror"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Sender:
    def __init__(self, folder: RunFolder, writer: str, damaged: Collection[str] = ()) -> None:
        self._folder, self._writer, self._damaged = folder, writer, set(damaged)
        self._began = False
        self._sent: set[int] = set()
        self.step: int | None = None  # of the last whole checkpoint that the mirror is known to have

    def send(self, contents: MirrorIndex, check: Callable[[], None]) -> None:
        """`check` is called between files, and may raise."""
        self._take_over(contents)
        with scratch_folder(self._folder) as scratch:
            still = self._hold_still(RunFolder(scratch))
            steps = still.checkpoints.steps()
            files = {
                path.relative_to(scratch).as_posix(): path
                for path in sorted(scratch.rglob("*"))
                if path.is_file()
            }
            self._make_way(contents, max(steps, default=-1))
            contents.finished &= still.finished

            def send(checksums: Mapping[str, str]) -> None:
                new = [
                    n
                    for n, checksum in checksums.items()
                    if n in self._damaged or not contents.has(n, checksum)
                ]
                contents.claim(new)
                try:
                    for name in new:
                        check()
                        contents.upload(scratch / name, name, checksums[name])
                        self._damaged.discard(name)
                finally:  # a later attempt need not send those again
                    if any(contents.own[name] for name in new):
                        check()
                        contents.save()

            def checksums_under(*tops: str) -> dict[str, str]:
                return {
                    n: file_digest(path)
                    for top in tops
                    for n, path in files.items()
                    if Path(n).parts[0] == top
                }

            # The logs reach at least as far as any checkpoint, and the best comes before those that name it.
            send(checksums_under(*SETTINGS, *log_names(still.record())))
            for step in steps:
                with suppress(DamagedCheckpoint):  # it must not take a sound one's place
                    self._send_checkpoint(contents, still.checkpoints.at(step), step, send)
            send(checksums_under(*result_names(still.record()), SUMMARY_FILE))
            if still.finished != contents.finished:
                contents.finished = still.finished
                contents.save()
        level = bool(steps) and self._is_sound(contents, steps[-1])
        unwanted = (name for name in contents.own if name not in files and parse_step(name) not in steps)
        contents.delete([name for name in unwanted if level or parse_step(name) is None])
        self._note_step(contents)

    def _take_over(self, contents: MirrorIndex) -> None:
        record = self._folder.record()
        if contents.run is None:
            contents.refuse_foreign(run_names(record))
        elif contents.run != run_id(record):
            raise MirrorError(contents.url, "holds another run. Choose another address.")
        elif self._began and contents.writer != self._writer:
            raise MirrorError(contents.url, "has been taken over by another command for this run.")
        self._note_step(contents)
        if self.step not in (None, *self._sent) and (self.step or 0) > max(
            self._folder.checkpoints.steps(), default=-1
        ):
            raise MirrorAheadError(
                contents.url, f"is ahead of this machine, at step {self.step:,}, and stays as it is."
            )
        if contents.writer != self._writer:
            contents.run, contents.writer = run_id(record), self._writer
            contents.save()
        self._began = True

    def _hold_still(self, still: RunFolder) -> RunFolder:
        """Links keep a checkpoint for as long as its upload takes, whatever is pruned meanwhile."""
        folder = self._folder
        while True:
            ended, steps = folder.summary_file.exists(), folder.checkpoints.steps()
            try:
                for step in steps:
                    _copy(
                        folder.checkpoints.at(step).path,
                        still.checkpoints.at(step).path,
                        link=True,
                        before_ns=sys.maxsize,
                    )
                for name in (*SETTINGS, *log_names(folder.record()), *[SUMMARY_FILE] * ended):
                    _copy(folder.path / name, still.path / name, link=False)
                for name in result_names(folder.record()) if still.finished else ():
                    finished = folder.summary_file.stat().st_mtime_ns  # an objective may export any names
                    _copy(folder.path / name, still.path / name, link=True, before_ns=finished)
                if set(steps) <= set(folder.checkpoints.steps()):
                    return still
            except FileNotFoundError:
                if not still.path.is_dir():
                    raise
            shutil.rmtree(still.path)
            still.path.mkdir()

    def _make_way(self, contents: MirrorIndex, newest: int) -> None:
        """The run has gone back, and the logs that are about to be sent do not reach these checkpoints."""
        if any(self._is_sound(contents, step) for step in contents.steps() if step <= newest):
            contents.delete(
                [name for step in contents.steps() if step > newest for name in contents.names_in(step)]
            )

    def _send_checkpoint(
        self,
        contents: MirrorIndex,
        checkpoint: Checkpoint,
        step: int,
        send: Callable[[Mapping[str, str]], None],
    ) -> None:
        manifest, path = manifest_name(step), checkpoint.path / MANIFEST
        if self._is_sound(contents, step):
            others = any(self._is_sound(contents, other) for other in contents.steps() if other != step)
            if not others or not path.is_file() or contents.has(manifest, file_digest(path)):
                self._sent.add(step)
                return
        listed = read_json(checkpoint.verified().path / MANIFEST)["sha256"]
        checksums = {manifest.removesuffix(MANIFEST) + name: checksum for name, checksum in listed.items()}
        contents.delete([name for name in contents.names_in(step) if name not in checksums])
        self._sent.add(step)
        send(checksums | {manifest: file_digest(path)})
        self._note_step(contents)

    def _is_sound(self, contents: MirrorIndex, step: int) -> bool:
        return contents.is_whole(step) and self._damaged.isdisjoint(contents.names_in(step))

    def _note_step(self, contents: MirrorIndex) -> None:
        self.step = max((step for step in contents.steps() if self._is_sound(contents, step)), default=None)


def _copy(source: Path, target: Path, link: bool, before_ns: int = 0) -> None:
    """Of a folder, the files that have Etude's names, or were there at `before_ns`."""
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        name = path.relative_to(source).as_posix()
        if path.is_file() and (
            path == source or is_run_file(source, name) or path.stat().st_mtime_ns <= before_ns
        ):
            _copy_file(path, target / name, link)


def _copy_file(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # not every disk has links
        if link:
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)


class Receiver:
    def __init__(self, contents: MirrorIndex) -> None:
        self._contents = contents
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
        with scratch_folder(folder) as scratch:
            self._require(self._names_under(*SETTINGS), scratch)
            arrived = RunFolder(scratch)
            arrived.tokenizer.mkdir(exist_ok=True)  # that of a speech model is empty
            record, own = arrived.record(), run_names(folder.record()) if folder.exists else []
            logs, results = log_names(record), [*result_names(record), SUMMARY_FILE]
            for name in run_names(record):
                if name not in own and (folder.path / name).exists():
                    raise InputError(
                        f"{display_path(folder.path / name)} is in the way, and Etude did not write it. "
                        "Choose another out."
                    )
            steps = [step for step in contents.steps() if self._checkpoint(step, arrived.checkpoints)]
            if not steps or steps[-1] < after:
                return None
            for name in self._names_under(*logs):
                if not self._fetch(name, scratch):
                    logger.warning(f"{contents.url}/{name} is missing or damaged, and is left out.")
            finished = contents.finished and steps[-1] == contents.steps()[-1]
            if finished and not all(self._fetch(name, scratch) for name in self._names_under(*results)):
                logger.warning(f"the model in {contents.url} is damaged, and will be written again.")
                finished = False
            # Cut off anywhere in this order, the folder is behind the mirror, and is restored again.
            checkpoints = [f"checkpoints/step-{step}" for step in steps]
            for path in scratch.rglob("*"):
                sync(path)
            for name in (*SETTINGS, *logs, *checkpoints, *results * finished):
                if (scratch / name).exists():
                    (folder.path / name).parent.mkdir(exist_ok=True)
                    if (scratch / name).is_dir():
                        remove_run_files(folder.path / name)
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
        logger.warning(
            f"{contents.url}/checkpoints/step-{step} is damaged or incomplete, and is passed over."
        )
        return False

    def _names_under(self, *tops: str) -> list[str]:
        """A name that was claimed may not have been written yet."""
        own, there = self._contents.own, self._contents.sizes
        return [name for name in own if top_name(name) in tops and (own[name] or name in there)]

    def _require(self, names: list[str], scratch: Path) -> None:
        for name in names:
            if not self._fetch(name, scratch):
                raise MirrorError(self._contents.url, f"has a damaged {name}. Choose another address.")

    def _fetch(self, name: str, scratch: Path) -> bool:
        """One without a checksum was being replaced, and is its old self or its new."""
        entry = self._contents.own[name]
        report_progress(f"Fetching {self._contents.url}", 0, 0)
        try:
            path = self._contents.download(name, scratch)
            if entry is None or file_digest(path) == entry[0]:
                return True
            path.unlink()
        except NotFoundError:
            pass
        self.damaged.add(name)
        return False


LOOK_SECONDS = 0.5
RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
OUTAGE_SECONDS = 30.0  # at the end, how long a store that fails is tried


class _Stopped(Exception):
    """The command has ended."""


class Uploader:
    def __init__(self, address: str, folder: RunFolder, sender: Sender, failing: str = "") -> None:
        self._address, self._folder, self._sender = address, folder, sender
        self._failing, self._level, self._stopped = failing, False, False
        self._ending = threading.Event()
        self._store: RemoteFS | None = None
        self._context = copy_context()  # in which a signal cancels the work
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._run], name="mirror", daemon=True
        )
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
            if self._level:
                logger.info(f"The mirror at {self._address} is up to date")
            else:
                has = "no checkpoint is known to be there" if step is None else f"it has step {step:,}"
                logger.warning(
                    f"the mirror at {self._address} is behind {self._folder}: {has}. "
                    "The same command, on this machine, catches it up."
                )

    def _is_undisturbed(self) -> bool:
        with suppress(PausedEarly):
            self._context.run(report_progress, f"Uploading to {self._address}", 0, 0)
            return True
        return False

    def _run(self) -> None:
        sent, delay, give_up = None, RETRY_SECONDS, None
        with suppress(_Stopped):
            while True:
                last, state = self._ending.is_set(), self._state()
                if state == sent and not last:
                    self._ending.wait(LOOK_SECONDS)
                    continue
                failure = self._attempt()
                if failure is None or isinstance(failure, MirrorAheadError):
                    sent, delay = state, RETRY_SECONDS
                    if last:
                        self._level = failure is None
                        return
                elif not last:
                    self._ending.wait(delay)
                    delay = min(2 * delay, LONGEST_RETRY_SECONDS)
                else:
                    give_up = give_up or time.monotonic() + OUTAGE_SECONDS
                    if isinstance(failure, MirrorError) or time.monotonic() >= give_up:
                        return
                    time.sleep(RETRY_SECONDS)

    def _state(self) -> list[tuple[int, int]]:
        checkpoints, state = self._folder.checkpoints, []
        with suppress(OSError):  # one was pruned just now
            for step in checkpoints.steps():
                state.append((step, checkpoints.at(step).path.stat().st_mtime_ns))
        return state

    def _attempt(self) -> Exception | None:
        try:
            self._check()
            self._store = self._store or RemoteFS(self._address)
            self._sender.send(MirrorIndex(self._store), self._check)
        except (EtudeError, OSError) as error:
            self._check()
            self._store = None  # its connection may be dead
            if isinstance(error, MirrorError) and self._failing != str(error):
                logger.warning(str(error))
            elif not self._failing:
                logger.warning(f"the mirror is falling behind, and will be tried again: {error}")
            self._failing = str(error)
            return error
        if self._failing:
            logger.info(f"The mirror at {self._address} has caught up")
        self._failing = ""
        return None

    def _check(self) -> None:
        if self._stopped:
            raise _Stopped
