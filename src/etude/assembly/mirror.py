"""What a command does with `checkpoint.mirror` as it opens its run: resume from it, replace it or refuse."""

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
    """A run's mirror, as one command uses it: `reconcile` before the run opens, and `attach` after."""

    def __init__(self, location: str, overwrite: bool, launchers: Sequence[str]) -> None:
        location = location.removeprefix("file://")
        self._url = location if is_url(location) else str(expand_user(location).absolute())
        self._overwrite, self._launchers = overwrite, launchers
        self._outage = ""  # why the mirror could not be reached
        self._damaged: set[str] = set()  # the mirror's files that have to be sent again
        self._must_claim = False

    @cached_property
    def _index(self) -> MirrorIndex:
        return MirrorIndex(RemoteFS(self._url))

    @contextmanager
    def fetch_record(self) -> Iterator[RunFolder | None]:
        """Yield a temporary folder with the record and the config of the mirrored run, if there is one."""
        with tempfile.TemporaryDirectory(prefix="etude-") as scratch:
            with self._required(), silenced():
                run = Receiver(self._index).fetch_settings(Path(scratch))
            yield run

    @property
    def has_checkpoint(self) -> bool:
        """Whether the mirror holds a complete checkpoint."""
        with self._required():
            return any(map(self._index.is_whole, self._index.steps()))

    def reconcile(
        self, folder: RunFolder, resumes: bool, refuse_changes: Callable[[RunFolder], None]
    ) -> None:
        """Fetch what the mirror has beyond the folder, or raise if the mirror holds another run."""
        if not is_url(self._url) and Path(self._url).resolve().is_relative_to(folder.path.resolve()):
            raise MirrorError(self._url, f"is inside out={folder}. Choose another URL.")
        if resumes and folder.checkpoints.steps():
            try:
                self._catch_up(folder)
            except RemoteError as error:
                self._outage = str(error)
                logger.warning(f"the mirror is falling behind, and will be tried again: {error}")
            return
        with self.fetch_record() as mirrored, self._required():
            index, self._must_claim = self._index, True
            is_local = folder.exists and index.run == run_id(folder.record())
            if index.run is None:
                index.refuse_foreign((*IN_EVERY_RUN, "model"))
            elif mirrored and not (is_local and self._overwrite):
                self._refuse_another(mirrored, refuse_changes)
            restarts = mirrored is not None and is_restart(mirrored.record().launchers, self._launchers)
            if (self._overwrite and not restarts) or not (index.steps() or index.finished):
                return
            if folder.begun and folder.checkpoints.steps():
                raise MirrorError(self._url, f"holds another run than {folder}. Choose another out.")
            had_whole = any(all(map(index.own.get, index.names_in(step))) for step in index.steps())
            if self._restore(folder, 0):
                self._must_claim = False
            elif had_whole or index.finished:
                raise MirrorError(self._url, "has no intact checkpoint left; --overwrite starts again.")

    def attach(self, folder: RunFolder, stack: ExitStack) -> None:
        """Upload the run, which has begun, in the background until `stack` closes."""
        if self._must_claim:  # now, so that a mirror that cannot be written is known before the first step
            with self._required():
                self._claim(folder)
        sender = Sender(folder, f"{THIS_PROCESS} {id(self)}", self._damaged)
        wait = math.inf if folder.finished else WAIT_SECONDS  # a finished run has only its upload left to do
        uploader = Uploader(self._url, folder, sender, self._outage)

        def finish(failure: type[BaseException] | None, *_: object) -> None:
            uploader.finish(0 if failure is KeyboardInterrupt else wait)

        stack.push(finish)

    def _claim(self, folder: RunFolder) -> None:
        """Empty the mirror of an earlier run's files, and mark it as this run's."""
        index, record = self._index, folder.record()
        if index.run is None:
            index.refuse_foreign(run_names(record))
        index.finished = False
        index.delete(list(index.own))
        index.run, index.writer = run_id(record), None
        index.save()

    def _catch_up(self, folder: RunFolder) -> None:
        index, local_step = self._index, -1
        if index.run is None:
            index.refuse_foreign(run_names(folder.record()))
        elif index.run != run_id(folder.record()):
            raise MirrorError(self._url, f"holds another run than {folder}. Choose another URL.")
        whole = list(filter(index.is_whole, index.steps()))
        if folder.finished or not whole:
            return
        with suppress(ModelError), silenced():
            checkpoints, latest = folder.checkpoints, folder.checkpoints.latest()
            local_step = next(step for step in checkpoints.steps() if checkpoints.at(step) == latest)
        if whole[-1] > local_step or index.finished:
            self._restore(folder, local_step)

    def _restore(self, folder: RunFolder, after: int) -> bool:
        receiver = Receiver(self._index)
        step, self._damaged = receiver.restore(folder, after), receiver.damaged
        if step is not None:
            logger.info(f"Fetched the run from {self._url}, at step {step:,}")
        return step is not None

    def _refuse_another(self, mirrored: RunFolder, refuse_changes: Callable[[RunFolder], None]) -> None:
        try:
            refuse_changes(mirrored)
        except ConfigError as error:
            changes = "".join(f"{line}\n" for line in str(error).splitlines() if line.startswith("  "))
            problem = f"holds another run:\n{changes}Choose another URL, or delete what is there."
            raise MirrorError(self._url, problem) from None

    @contextmanager
    def _required(self) -> Iterator[None]:
        """Make an unreachable mirror an error, since without it a run might be started twice."""
        try:
            yield
        except RemoteError as error:
            raise RemoteError(
                f"checkpoint.mirror: {error} The run may be there already, so it does not begin here."
            ) from None
