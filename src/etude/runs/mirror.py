"""What a mirror holds: a run folder's files under their own names, and an index of those that are Etude's.

A name enters the index before its object is written, and leaves after that is deleted. So at every
instant, whatever the index does not name is somebody else's. Frozen weights are there once, beside the
checkpoints, and the index says which of their files each checkpoint needs.
"""

import json
import re
import tempfile
from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from pathlib import Path

from etude.config.settings import with_original_names
from etude.errors import InputError
from etude.runs.checkpoint import is_frozen_file
from etude.runs.record import CONFIG_FILE, DETAILS_FILE, METRICS_FILE, SUMMARY_FILE, RunRecord
from etude.runs.run_folder import is_export
from etude.utils import files
from etude.utils.remote_fs import NotFoundError, RemoteFS, is_plain_name

FORMAT = 2  # format 1 is the same, but has no frozen files
INDEX = "etude-mirror.json"
SETTINGS = (files.RECORD_FILE, CONFIG_FILE, files.SPLIT_FILE, "tokenizer")
_LOGS = (METRICS_FILE, DETAILS_FILE, "tensorboard", files.HISTORY_FILE, files.REPORT, files.MEMORY_FILE)
IN_EVERY_RUN = (*SETTINGS, *_LOGS, "checkpoints", SUMMARY_FILE)
_IN_CHECKPOINT = re.compile(r"checkpoints/step-(0|[1-9]\d{0,17})/")


class MirrorError(InputError):
    """The mirror is not this run's to use as it stands. Waiting will not change that."""

    def __init__(self, url: str, problem: str) -> None:
        super().__init__(f"checkpoint.mirror: {url} {problem}")


class MirrorIndex:
    """A mirror's index and listing, as they were read and as this object has changed them since."""

    def __init__(self, remote: RemoteFS) -> None:
        self._remote, self.url = remote, remote.url
        self.run: str | None = None  # its `run_id`
        self.writer: str | None = None  # the command that last took the mirror over
        self.finished = False
        # The checksum and size of each object; or None while it is being written or deleted.
        self.own: dict[str, tuple[str, int] | None] = {}
        self.frozen: dict[int, list[str]] = {}  # the names of the frozen files that each checkpoint needs
        self.milestones: set[int] = set()  # which stay here even if the run folder no longer has them
        self.sizes: dict[str, int] = {}  # of all that is there
        with suppress(NotFoundError):
            self._parse(remote.read(self._path(INDEX)))
        with suppress(NotFoundError):
            self.sizes = {name: info["size"] for name, info in remote.below(remote.path).items()}

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints that were begun, whole or not."""
        return sorted({step for step in map(parse_step, self.own) if step is not None})

    def names_in(self, step: int) -> list[str]:
        """Return the names of a checkpoint's files."""
        return [name for name in self.own if parse_step(name) == step]

    def needed_by(self, step: int) -> list[str]:
        """Return the names of a checkpoint's frozen files, and of its own."""
        return [*self.frozen.get(step, ()), *self.names_in(step)]

    def unused_frozen(self) -> list[str]:
        """Return the names of the frozen files that no checkpoint needs."""
        needed = {name for step in self.steps() for name in self.frozen.get(step, ())}
        return [name for name in self.own if is_frozen(name) and name not in needed]

    def is_whole(self, step: int) -> bool:
        """Return whether a checkpoint is complete, as far as can be told without reading it."""
        return manifest_name(step) in self.own and all(map(self.has, self.needed_by(step)))

    def is_sound(self, step: int, damaged: Set[str]) -> bool:
        """Return whether a checkpoint is whole, and needs none of the objects known to be `damaged`."""
        return self.is_whole(step) and damaged.isdisjoint(self.needed_by(step))

    def has(self, name: str, checksum: str | None = None) -> bool:
        """Return whether an object is there at its recorded size, and has `checksum` if that is given."""
        entry = self.own.get(name)
        return entry is not None and entry[1] == self.sizes.get(name) and checksum in (None, entry[0])

    def refuse_foreign(self, tops: Collection[str]) -> None:
        """Raise if anything under these top-level names is somebody else's."""
        self._refuse(name for name in self.sizes if top_name(name) in tops and not name.endswith("-partial"))

    def claim(self, names: Collection[str]) -> None:
        """Enter names in the index as being written, unless they are somebody else's."""
        self._refuse(name for name in names if name in self.sizes)
        if names:
            self.own |= dict.fromkeys(names)
            self.save()

    def upload(self, source: Path, name: str, checksum: str) -> None:
        """Upload a file under a name that was claimed. It counts once the index is saved."""
        self._remote.upload(source, self._path(name))
        self.sizes[name] = source.stat().st_size
        self.own[name] = checksum, self.sizes[name]

    def download(self, name: str, folder: Path) -> Path:
        """Download an object to its name under `folder`, and return that path."""
        self._remote.download(self._path(name), folder / name)
        return folder / name

    def delete(self, names: Collection[str]) -> None:
        """Delete objects, manifests and the summary first, so that no remainder passes for whole."""
        if not names:
            return
        self.claim(names)
        for name in sorted(names, key=lambda name: (not name.endswith((files.MANIFEST, SUMMARY_FILE)), name)):
            self._remote.delete(self._path(name))
            del self.own[name]
            self.sizes.pop(name, None)
        for folder in sorted({folder for name in names for folder in Path(name).parents[:-1]}, reverse=True):
            self._remote.delete_if_empty(self._path(folder.as_posix()))
        self.save()

    def save(self) -> None:
        """Upload the index."""
        index = {"format": FORMAT, "run": self.run, "writer": self.writer, "finished": self.finished}
        frozen = {step: self.frozen[step] for step in self.steps() if self.frozen.get(step)}
        milestones = sorted(self.milestones.intersection(self.steps()))
        text = files.to_json(index | {"objects": self.own, "frozen": frozen, "milestones": milestones})
        with tempfile.TemporaryDirectory(prefix="etude-") as folder:
            Path(folder, INDEX).write_bytes(text.encode())
            self._remote.upload(Path(folder, INDEX), self._path(INDEX))

    def _refuse(self, names: Iterable[str]) -> None:
        if foreign := sorted(set(names) - set(self.own)):
            raise MirrorError(
                self.url,
                f"holds {foreign[0]}, which Etude did not write and would replace. Choose another location.",
            )

    def _parse(self, text: bytes) -> None:
        try:
            index = json.loads(text)
            if index["format"] > FORMAT:
                raise MirrorError(self.url, "was written by a later Etude. Upgrade to open it.")
            self.run, self.writer, self.finished = str(index["run"]), index["writer"], bool(index["finished"])
            for name, entry in index["objects"].items():
                if not is_plain_name(name):
                    raise MirrorError(self.url, f"names a file outside the run in its {INDEX}: {name!r}.")
                self.own[name] = None if entry is None else (str(entry[0]), int(entry[1]))
            for step, names in index["frozen"].items() if index["format"] > 1 else ():
                if not all(map(is_frozen, names)):
                    raise ValueError(names)
                self.frozen[int(step)] = list(names)
            self.milestones = set(map(int, index.get("milestones", ())))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise MirrorError(self.url, f"has a damaged {INDEX}. Choose another location.") from None

    def _path(self, name: str) -> str:
        return f"{self._remote.path.rstrip('/')}/{name}"


def run_id(record: RunRecord) -> str:
    """Return a digest that identifies a run. The launchers tell apart two that the same command began."""
    typed = with_original_names(record.typed)
    return files.value_digest([record.recipe, typed, record.data, record.launchers])[:32]


def parse_step(name: str) -> int | None:
    """Return the step of the checkpoint that a name lies in, if it does."""
    match = _IN_CHECKPOINT.match(name)
    return int(match[1]) if match else None


def manifest_name(step: int) -> str:
    """Return the name of a checkpoint's manifest."""
    return f"checkpoints/step-{step}/{files.MANIFEST}"


def frozen_name(file: str) -> str:
    """Return the name of a frozen file, given what a manifest calls it."""
    return f"checkpoints/{file}"


def is_frozen(name: str) -> bool:
    """Return whether a name is that of a frozen file."""
    return top_name(name) == "checkpoints" and is_frozen_file(name.partition("/")[2])


def top_name(name: str) -> str:
    """Return the file or folder at the top of the run that a name lies in."""
    return name.partition("/")[0]


def result_names(record: RunRecord) -> list[str]:
    """Return the names that only a finished run has, beside its summary."""
    return [name for name in filter(is_export, record.exports) if name not in (*IN_EVERY_RUN, files.PICTURES)]


def log_names(record: RunRecord) -> list[str]:
    """Return the names of the logs, which grow as the run goes on."""
    return [*_LOGS, files.PICTURES] if files.PICTURES in record.exports else list(_LOGS)


def run_names(record: RunRecord) -> list[str]:
    """Return the files and folders at the top of a run folder that are the run's, and not its user's."""
    return list(dict.fromkeys([*IN_EVERY_RUN, *log_names(record), *result_names(record)]))
