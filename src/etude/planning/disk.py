"""The most that a run's folder comes to hold."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from etude.data.cache import Cache
from etude.engine.run_folder import RunFolder
from etude.optim.schedule import Schedule
from etude.planning.rehearsal import Rehearsal
from etude.planning.stage import Stage


@dataclass(frozen=True)
class Disk:
    """In bytes."""

    total: int  # in the run folder at its fullest
    checkpoint: int
    checkpoints: int  # the most at a time, with one that is being written
    model: int
    used: int  # by the run so far
    free: int
    cache: int  # all that it holds, with this run's data


def disk_of(rehearsals: Sequence[Rehearsal], folder: RunFolder, seconds: float) -> Disk:
    stages = [own.stage for own in rehearsals]
    objective, config = stages[0].objective, stages[0].config
    texts = sum(len(text.encode()) for text in objective.setup.corpus.tokenizer.files().values())
    checkpoint = _bytes(objective.saved_tensors().values()) + sum(rehearsals[0].update.state.values()) + texts
    checkpoint += max(own.batch_size * _bytes(own.objective.initial_carry().values()) for own in stages)
    model = sum(_bytes(network.parameters()) + texts for network in objective.networks().values())

    by_the_clock = int(seconds / 60 / config.checkpoint.minutes) if config.checkpoint.minutes else 0
    written = len(folder.checkpoints.steps()) or int(stages[0].progress.step > 0)  # a branch copies one
    written += by_the_clock + sum(map(_saves, stages))
    beside = max((own.validations > 1) + _has_stable_step(own) for own in stages)
    beside += 2 * (config.train.rollback.ratio is not None)  # one to go back to, and the best before that
    kept = min(written, config.checkpoint.keep + beside) if config.checkpoint.keep else written
    most = min(written, kept + 1)
    return Disk(
        total=max(most * checkpoint, kept * checkpoint + model) + texts,
        checkpoint=checkpoint,
        checkpoints=most,
        model=model,
        used=_bytes_under(folder.path) if folder.exists else 0,
        free=shutil.disk_usage(nearest_existing(folder.path)).free,
        cache=_bytes_under(Cache(config.data.cache).folder),
    )


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _saves(stage: Stage) -> int:
    """At the most: each validation may find a better model."""
    routine, first = (
        stage.times_due(stage.config.checkpoint.every),
        stage.config.train.rollback.ratio is not None,
    )
    return min(stage.steps_left, routine + max(0, stage.validations - 1) + _has_stable_step(stage)) + first


def _has_stable_step(stage: Stage) -> bool:
    progress, steps = stage.progress, stage.length.steps
    stable = Schedule(stage.config.optim, steps, progress.branched_at, progress.phase_start).last_stable_step
    return 0 < (stable or 0) < steps


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _bytes_under(folder: Path) -> int:
    total = 0
    with suppress(OSError):  # a run may be pruning it
        for path in folder.rglob("*"):
            total += path.stat().st_size if path.is_file() else 0
    return total
