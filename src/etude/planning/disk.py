"""The most disk space that a run's folder comes to take."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from etude.data.io.cache import Cache
from etude.hf.export_model import default_export_dtype
from etude.model.networks import Network
from etude.ops.storage import full_shape
from etude.planning.dry_run import DryRun
from etude.planning.phase import RemainingPhase
from etude.runs.checkpoint import FROZEN_FILE, Checkpoints
from etude.runs.run_folder import RunFolder
from etude.training.state import split_saved_tensors

_HEADER_BYTES = 100  # for a tensor's name, shape and place in its file


@dataclass(frozen=True)
class Disk:
    """What a run needs of the disk, and what there is. Sizes are in bytes."""

    total: int  # in the run folder at its fullest
    checkpoint: int  # without the frozen weights
    checkpoints: int  # the most at a time, with one that is being written
    frozen: int  # the weights that all checkpoints share
    model: int
    used: int  # by the run so far
    free: int
    cache: int  # all that it holds, with this run's data


def estimate_disk(dry_runs: Sequence[DryRun], folder: RunFolder, seconds: float) -> Disk:
    """Return an upper bound for a run that takes so many seconds."""
    phases, optimizer = [run.phase for run in dry_runs], sum(dry_runs[0].update_cost.state.values())
    objective, config, corpus = phases[0].objective, phases[0].config, phases[0].objective.setup.corpus
    tokenizer = sum(len(text.encode()) for text in corpus.tokenizer.files().values())
    carried = max(each.batch_size * _tensor_bytes(each.objective.initial_carry().values()) for each in phases)
    weights, frozen = _estimate_weights(phases)
    checkpoint = weights + optimizer + carried + tokenizer
    model = sum(_export_bytes(network) + tokenizer for network in objective.networks().values())

    by_the_clock = int(seconds / 60 / config.checkpoint.minutes) if config.checkpoint.minutes else 0
    written = len(folder.checkpoints.steps()) or int(phases[0].progress.step > 0)  # a branch copies one
    written += by_the_clock + sum(map(_max_saves, phases))
    protected = max((each.validations > 1) + _has_stable_step(each) for each in phases)
    if config.train.rollback.ratio is not None:
        protected += 2  # one to go back to, and the best before that
    protected += sum(folder.checkpoints.at(step).is_milestone for step in folder.checkpoints.steps())
    protected += sum(each.milestones for each in phases)
    kept = min(written, config.checkpoint.keep + protected) if config.checkpoint.keep else written
    most = min(written, kept + 1)
    unshared = _unshared_bytes(folder.checkpoints, checkpoint) if frozen else 0
    return Disk(
        total=max(most * checkpoint, kept * checkpoint + model) + frozen + unshared + tokenizer,
        checkpoint=checkpoint,
        checkpoints=most,
        frozen=frozen,
        model=model,
        used=_folder_bytes(folder.path) if folder.exists else 0,
        free=shutil.disk_usage(nearest_existing(folder.path)).free,
        cache=_folder_bytes(Cache(config.data.cache).folder),
    )


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest of its parents that does."""
    return next(each for each in (path, *path.parents) if each.exists())


def _estimate_weights(phases: Sequence[RemainingPhase]) -> tuple[int, int]:
    """Return the most that one checkpoint's own weights take, and what the frozen ones take in all."""
    own, shared, before = 0, 0, dict[str, Tensor]()
    for phase in phases:
        changing, frozen = split_saved_tensors(phase.objective)
        own = max(own, _tensor_bytes(changing.values()) + _HEADER_BYTES * (len(changing) + len(frozen)))
        shared += _tensor_bytes(tensor for name, tensor in frozen.items() if name not in before)
        before = frozen
    return own, shared


def _unshared_bytes(checkpoints: Checkpoints, usual: int) -> int:
    """Return by how much the checkpoints that have their own frozen weights, as in format 1, are larger."""
    paths = (checkpoints.at(step).path for step in checkpoints.steps())
    return sum(max(0, _folder_bytes(path) - usual) for path in paths if not (path / FROZEN_FILE).exists())


def _max_saves(phase: RemainingPhase) -> int:
    """Return how many checkpoints the phase writes if each validation finds a better model."""
    config, best = phase.config, max(0, phase.validations - 1)
    saves = phase.times_due(config.checkpoint.every) + phase.milestones + best + _has_stable_step(phase)
    return min(phase.steps_left, saves) + (config.train.rollback.ratio is not None)  # one to go back to


def _has_stable_step(phase: RemainingPhase) -> bool:
    """Return whether a checkpoint is kept from just before the learning rate decays."""
    return 0 < (phase.schedule.last_step_before_decay or 0) < phase.length.steps


def _export_bytes(network: Network) -> int:
    """Return the most that a network's export takes. It has no packed weights."""
    exported = default_export_dtype(network).itemsize
    return sum(full_shape(each).numel() * max(exported, each.itemsize) for each in network.parameters())


def _tensor_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _folder_bytes(folder: Path) -> int:
    """Return the size of a folder's files. One with several hard links counts once."""
    sizes = {}
    with suppress(OSError):  # a run may be pruning it
        for path in filter(Path.is_file, folder.rglob("*")):
            found = path.stat()
            sizes[(found.st_dev, found.st_ino) if found.st_nlink > 1 else path] = found.st_size
    return sum(sizes.values())
