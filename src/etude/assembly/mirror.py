"""What a command does with `checkpoint.mirror` as it opens its run: go on from it, replace or refuse it."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from etude.distributed.environment import THIS_PROCESS, is_restart
from etude.errors import ConfigError, ModelError
from etude.runs.mirror import IN_EVERY_RUN, MirrorError, MirrorIndex, run_id, run_names
from etude.runs.mirror_sync import Receiver, Sender, Uploader
from etude.runs.run_folder import RunFolder
from etude.utils.files import expand_user
from etude.utils.logging import logger, silenced
from etude.utils.remote_fs import RemoteError, RemoteFS
from etude.utils.urls import is_url

WAIT_SECONDS = 600.0  # for the last upload


class RunMirror:
    def __init__(self, place: str, overwrite: bool, launchers: Sequence[str]) -> None:
        place = place.removeprefix("file://")
        self._address = place if is_url(place) else str(expand_user(place).absolute())
        self._overwrite, self._launchers = overwrite, launchers
        self._outage, self._damaged, self._claims = "", set[str](), False

    @cached_property
    def _contents(self) -> MirrorIndex:
        return MirrorIndex(RemoteFS(self._address))

    @contextmanager
    def described(self) -> Iterator[RunFolder | None]:
        """The record and the config of the run that is there."""
        with tempfile.TemporaryDirectory(prefix="etude-") as scratch:
            with self._needed(), silenced():
                run = Receiver(self._contents).description(Path(scratch))
            yield run

    @property
    def has_checkpoint(self) -> bool:
        with self._needed():
            return any(map(self._contents.is_whole, self._contents.steps()))

    def consult(
        self, folder: RunFolder, continues: bool, refuse_changes: Callable[[RunFolder], None]
    ) -> None:
        """Before the run is opened. If the mirror has more of it than the folder, the folder gets that."""
        self._refuse_overlap(folder)
        if continues and folder.checkpoints.steps():
            try:
                self._catch_up(folder)
            except RemoteError as error:
                self._outage = str(error)
                logger.warning(f"the mirror is falling behind, and will be tried again: {error}")
            return
        with self.described() as theirs, self._needed():
            contents, self._claims = self._contents, True
            is_local = folder.exists and contents.run == run_id(folder.record())
            if contents.run is None:
                contents.refuse_foreign((*IN_EVERY_RUN, "model"))
            elif theirs and not (is_local and self._overwrite):
                self._refuse_another(theirs, refuse_changes)
            restarts = theirs is not None and is_restart(theirs.record().launchers, self._launchers)
            if (self._overwrite and not restarts) or not (contents.steps() or contents.finished):
                return
            if folder.begun and folder.checkpoints.steps():
                raise MirrorError(self._address, f"holds another run than {folder}. Choose another out.")
            had_whole = any(all(map(contents.own.get, contents.names_in(step))) for step in contents.steps())
            if self._restore(folder, 0):
                self._claims = False
            elif had_whole or contents.finished:
                raise MirrorError(self._address, "has no intact checkpoint left; --overwrite starts again.")

    def attach(self, folder: RunFolder, stack: ExitStack) -> None:
        """Once the run has begun. It is uploaded until `stack` closes."""
        if self._claims:  # now, so that a mirror that cannot be written is known before the first step
            with self._needed():
                self._claim(folder)
        sender, idle = Sender(folder, f"{THIS_PROCESS} {id(self)}", self._damaged), folder.finished
        uploader = Uploader(self._address, folder, sender, self._outage)

        def finish(failure: type[BaseException] | None, *_: object) -> None:
            uploader.finish(0 if failure is KeyboardInterrupt else math.inf if idle else WAIT_SECONDS)

        stack.push(finish)

    def _claim(self, folder: RunFolder) -> None:
        contents, record = self._contents, folder.record()
        if contents.run is None:
            contents.refuse_foreign(run_names(record))
        contents.finished = False
        contents.delete(list(contents.own))
        contents.run, contents.writer = run_id(record), None
        contents.save()

    def _catch_up(self, folder: RunFolder) -> None:
        contents, here = self._contents, -1
        if contents.run is None:
            contents.refuse_foreign(run_names(folder.record()))
        elif contents.run != run_id(folder.record()):
            raise MirrorError(self._address, f"holds another run than {folder}. Choose another address.")
        if folder.finished or not (whole := list(filter(contents.is_whole, contents.steps()))):
            return
        with suppress(ModelError):
            with silenced():
                latest = folder.checkpoints.latest()
            here = next(step for step in folder.checkpoints.steps() if folder.checkpoints.at(step) == latest)
        if whole[-1] > here or contents.finished:
            self._restore(folder, here)

    def _restore(self, folder: RunFolder, after: int) -> bool:
        receiver = Receiver(self._contents)
        step, self._damaged = receiver.restore(folder, after), receiver.damaged
        if step is not None:
            logger.info(f"Fetched the run from {self._address}, at step {step:,}")
        return step is not None

    def _refuse_another(self, theirs: RunFolder, refuse_changes: Callable[[RunFolder], None]) -> None:
        try:
            refuse_changes(theirs)
        except ConfigError as error:
            changes = "".join(f"{line}\n" for line in str(error).splitlines() if line.startswith("  "))
            raise MirrorError(
                self._address,
                f"holds another run:\n{changes}Choose another address, or delete what is there.",
            ) from None

    def _refuse_overlap(self, folder: RunFolder) -> None:
        if not is_url(self._address) and Path(self._address).resolve().is_relative_to(folder.path.resolve()):
            raise MirrorError(self._address, f"is inside out={folder}. Choose another address.")

    @contextmanager
    def _needed(self) -> Iterator[None]:
        try:
            yield
        except RemoteError as error:
            raise RemoteError(
                f"checkpoint.mirror: {error} The run may be there already, so it does not begin here."
            ) from None
