"""Bringing a mirror level with the run folder, in an order that can be cut off anywhere."""

import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.digests import file_digest
from etude.engine.checkpoint import Checkpoint, DamagedCheckpoint
from etude.engine.own_files import is_own
from etude.engine.run_folder import RunFolder
from etude.engine.run_record import SUMMARY_FILE
from etude.json_files import read_json
from etude.markers import MANIFEST
from etude.mirror.contents import (
    SETTINGS,
    Contents,
    MirrorError,
    all_of,
    logs_of,
    manifest_of,
    results_of,
    run_id,
    step_of,
)


class Ahead(MirrorError):
    """Another machine took the run further than it is here."""


@contextmanager
def scratch_in(folder: RunFolder) -> Iterator[Path]:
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

    def send(self, contents: Contents, check: Callable[[], None]) -> None:
        """`check` is called between files, and may raise."""
        self._take_over(contents)
        with scratch_in(self._folder) as scratch:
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
            send(checksums_under(*SETTINGS, *logs_of(still.record())))
            for step in steps:
                with suppress(DamagedCheckpoint):  # it must not take a sound one's place
                    self._send_checkpoint(contents, still.checkpoints.at(step), step, send)
            send(checksums_under(*results_of(still.record()), SUMMARY_FILE))
            if still.finished != contents.finished:
                contents.finished = still.finished
                contents.save()
        level = bool(steps) and self._is_sound(contents, steps[-1])
        unwanted = (name for name in contents.own if name not in files and step_of(name) not in steps)
        contents.delete([name for name in unwanted if level or step_of(name) is None])
        self._note_step(contents)

    def _take_over(self, contents: Contents) -> None:
        record = self._folder.record()
        if contents.run is None:
            contents.refuse_foreign(all_of(record))
        elif contents.run != run_id(record):
            raise MirrorError(contents.address, "holds another run. Choose another address.")
        elif self._began and contents.writer != self._writer:
            raise MirrorError(contents.address, "has been taken over by another command for this run.")
        self._note_step(contents)
        if self.step not in (None, *self._sent) and (self.step or 0) > max(
            self._folder.checkpoints.steps(), default=-1
        ):
            raise Ahead(
                contents.address, f"is ahead of this machine, at step {self.step:,}, and stays as it is."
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
                for name in (*SETTINGS, *logs_of(folder.record()), *[SUMMARY_FILE] * ended):
                    _copy(folder.path / name, still.path / name, link=False)
                for name in results_of(folder.record()) if still.finished else ():
                    finished = folder.summary_file.stat().st_mtime_ns  # an objective may export any names
                    _copy(folder.path / name, still.path / name, link=True, before_ns=finished)
                if set(steps) <= set(folder.checkpoints.steps()):
                    return still
            except FileNotFoundError:
                if not still.path.is_dir():
                    raise
            shutil.rmtree(still.path)
            still.path.mkdir()

    def _make_way(self, contents: Contents, newest: int) -> None:
        """The run has gone back, and the logs that are about to be sent do not reach these checkpoints."""
        if any(self._is_sound(contents, step) for step in contents.steps() if step <= newest):
            contents.delete(
                [name for step in contents.steps() if step > newest for name in contents.names_in(step)]
            )

    def _send_checkpoint(
        self, contents: Contents, checkpoint: Checkpoint, step: int, send: Callable[[Mapping[str, str]], None]
    ) -> None:
        manifest, path = manifest_of(step), checkpoint.path / MANIFEST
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

    def _is_sound(self, contents: Contents, step: int) -> bool:
        return contents.is_whole(step) and self._damaged.isdisjoint(contents.names_in(step))

    def _note_step(self, contents: Contents) -> None:
        self.step = max((step for step in contents.steps() if self._is_sound(contents, step)), default=None)


def _copy(source: Path, target: Path, link: bool, before_ns: int = 0) -> None:
    """Of a folder, the files that have Etude's names, or were there at `before_ns`."""
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        name = path.relative_to(source).as_posix()
        if path.is_file() and (
            path == source or is_own(source, name) or path.stat().st_mtime_ns <= before_ns
        ):
            _copy_file(path, target / name, link)


def _copy_file(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # not every disk has links
        if link:
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
