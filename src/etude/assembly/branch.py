"""Starting a new run from another's checkpoint, with its optimizer and its place in the data."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from etude.config import user_code
from etude.config.recipes import Recipe
from etude.config.schema import Config, ResolvedConfig
from etude.config.settings import (
    FREE_KEYS,
    as_resolved,
    build_config,
    build_options,
    flatten,
    merge,
    phase_config,
    to_settings,
    with_settings,
)
from etude.config.stored import StoredInt
from etude.errors import ConfigError
from etude.objectives.registry import find_objective
from etude.optim.schedule import Schedule, to_steps
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.state import Progress
from etude.utils.files import MANIFEST, display_path
from etude.utils.logging import logger

_FIXED_BY_THE_WEIGHTS = ("model.", "tokenizer.", "optim.name", "objective.name")
_SWITCHED_RATIO = 0.1


def inherit(recipe: Recipe, parent: Config) -> Config:
    """The parent's settings, under the user's. Layout, logging and pauses are not inherited."""
    own = {key: value for key, value in to_settings(recipe.config()).items() if key in FREE_KEYS}
    typed = {key: value for key, value in recipe.typed.items() if value is not None}
    if user_code.portable_name(recipe.config().objective.name) == user_code.portable_name(
        parent.objective.name
    ):
        typed.pop("objective.name", None)  # its file may have moved
    return build_config(merge(to_settings(parent) | own, typed))


@dataclass(frozen=True)
class BranchParent:
    checkpoint: Checkpoint

    @classmethod
    def at(cls, path: Path) -> "BranchParent":
        if (path / MANIFEST).is_file():
            return cls(Checkpoint(path).verified())
        run = RunFolder(path)
        latest = run.checkpoints.latest() if run.exists else None
        if latest is None:
            raise ConfigError(
                f"train.branch_from: {display_path(path)} is not a checkpoint, or a run that has one."
            )
        stable = cls(latest).schedule.last_stable_step
        return cls(
            run.checkpoints.at(stable).verified(stable)
            if stable and stable in run.checkpoints.steps()
            else latest
        )

    @property
    def config(self) -> ResolvedConfig:
        """Of the phase that the checkpoint is in, as a run of one phase that ends where that one does."""
        config, progress = phase_config(as_resolved(self.run.config()), self.progress.phase), self.progress
        steps = self._steps
        schedule = Schedule(config.optim, steps, start=progress.phase_start)
        changes: dict[str, Any] = {"optim.warmup": schedule.warmup_end}
        if config.phases:
            decay = to_steps(config.optim.decay, steps - progress.phase_start)
            changes |= {"phases": None, "train.steps": steps, "optim.decay": decay}
        return with_settings(config, changes)

    @property
    def progress(self) -> Progress:
        return self.checkpoint.value("progress", Progress)

    @property
    def _steps(self) -> int:
        return self.checkpoint.value("steps", StoredInt)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.optim, self._steps, self.progress.branched_at)

    @property
    def _rate(self) -> float:
        return self.config.optim.lr * self.schedule.factor(max(self.progress.step, 1))

    def config_for(self, recipe: Recipe) -> Config:
        """The branch's config. Its warm-up is the parent's, not a share of its own length."""
        config = inherit(recipe, self.config)
        if config.phases:
            raise ConfigError("A run from train.branch_from cannot have phases. Branch again for each.")
        if recipe.base and recipe.base != (self.run.record().recipe or recipe.base):
            raise ConfigError(
                f"train.branch_from: that run's recipe is {self.run.record().recipe}, not {recipe.base}."
            )
        if config.optim.schedule == "switch_linear":
            defaults = {"optim.lr": self._rate, "optim.final_lr_ratio": _SWITCHED_RATIO}
            config = with_settings(config, {k: v for k, v in defaults.items() if recipe.typed.get(k) is None})
        kind = find_objective(self.config.objective.name)
        fixed = (*_FIXED_BY_THE_WEIGHTS, *(f"objective.{name}" for name in kind.fixed_options))
        before, now = to_settings(self.config), to_settings(config)
        if config.objective.name == self.config.objective.name:  # as they are read, and not as typed
            now |= flatten(build_options(kind.Options, config).model_dump(mode="json"), "objective.")
        for key in now:
            if key.startswith(fixed) and not key.endswith("dropout") and now[key] != before.get(key):
                raise ConfigError(
                    f"{key} is {before.get(key)} in train.branch_from, and a branch cannot change it."
                )
        return config

    def starting_progress(self, config: Config, data: dict[str, Any]) -> Progress:
        """Other data, or other cuts of it, are read from their beginning."""
        progress = self.progress.without_best()
        progress = replace(progress, phase_start=0, branched_at=progress.step, skipped_in_a_row=0)
        progress = replace(progress, usual_loss=None, high_in_a_row=0, rollbacks=0)
        same_data = data["data.train"] == self.run.record().data.get("data.train")
        if same_data and config.data.seq_len == self.config.data.seq_len:
            return progress
        return progress.with_data_rewound()

    def warn_of_jump(self, config: ResolvedConfig, steps: int) -> None:
        step, schedule, before = self.progress.step, self.schedule, self._rate
        after = config.optim.lr * Schedule(config.optim, steps, step).factor(step + 1)
        if step > schedule.warmup_end and after > 1.1 * before:
            logger.warning(f"the learning rate jumps from {before:.2g} to {after:.2g}; optim.lr sets it")

    def copy_into(self, folder: RunFolder, progress: Progress, steps: int) -> None:
        """From here on the branch is an ordinary run, and needs its parent no more."""
        values = {**self.checkpoint.values(), "progress": asdict(progress), "steps": steps}
        self.checkpoint.copy_to(folder.checkpoints.at(progress.step), values, folder.own_files())

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.checkpoint.path)  # a checkpoint holds its run's config and record
