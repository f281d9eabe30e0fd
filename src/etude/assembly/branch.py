"""`train.branch_from`: starting a new run from another's checkpoint, with its optimizer and data position."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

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
from etude.config.user_code import portable_name
from etude.errors import ConfigError
from etude.objectives.registry import find_objective
from etude.optim.schedule import Schedule, to_steps
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.state import Progress
from etude.utils.files import MANIFEST, display_path
from etude.utils.logging import logger

_FIXED_BY_THE_WEIGHTS = ("model.", "tokenizer.", "optim.name", "objective.name")
_SWITCH_FINAL_LR_RATIO = 0.1  # where the switch_linear schedule ends


def inherit(recipe: Recipe, parent: Config) -> Config:
    """Return the user's settings over the parent's. Layout, logging and pauses are not inherited."""
    free = {key: value for key, value in to_settings(recipe.config()).items() if key in FREE_KEYS}
    typed = {key: value for key, value in recipe.typed.items() if value is not None}
    if portable_name(recipe.config().objective.name) == portable_name(parent.objective.name):
        typed.pop("objective.name", None)  # its file may have moved
    return build_config(merge(to_settings(parent) | free, typed))


@dataclass(frozen=True)
class BranchParent:
    """The checkpoint that a run branches from."""

    checkpoint: Checkpoint

    @classmethod
    def find(cls, path: Path) -> "BranchParent":
        """Open a checkpoint, or for a run folder its last checkpoint before the decay, or else its latest."""
        if (path / MANIFEST).is_file():
            return cls(Checkpoint(path).verify())
        run = RunFolder(path)
        latest = run.checkpoints.latest() if run.exists else None
        if latest is None:
            raise ConfigError(
                f"train.branch_from: {display_path(path)} is not a checkpoint, or a run that has one."
            )
        stable = cls(latest).schedule.last_stable_step
        if stable and stable in run.checkpoints.steps():
            return cls(run.checkpoints.at(stable).verify(stable))
        return cls(latest)

    @property
    def config(self) -> ResolvedConfig:
        """The config of the checkpoint's phase, as a run of one phase that ends where that phase does."""
        progress, steps = self.progress, self._steps
        config = phase_config(as_resolved(self.run.config()), progress.phase)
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
    def _current_lr(self) -> float:
        return self.config.optim.lr * self.schedule.factor(max(self.progress.step, 1))

    def config_for(self, recipe: Recipe) -> Config:
        """Return the branch's config. Its warm-up is the parent's, not a fraction of its own length."""
        config = inherit(recipe, self.config)
        if config.phases:
            raise ConfigError("A run from train.branch_from cannot have phases. Branch again for each.")
        parent_recipe = self.run.record().recipe
        if recipe.base and parent_recipe and recipe.base != parent_recipe:
            raise ConfigError(f"train.branch_from: that run's recipe is {parent_recipe}, not {recipe.base}.")
        if config.optim.schedule == "switch_linear":
            defaults = {"optim.lr": self._current_lr, "optim.final_lr_ratio": _SWITCH_FINAL_LR_RATIO}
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
        """Return the branch's counters. New data, or a new `data.seq_len`, is read from the beginning."""
        progress = self.progress.without_best()
        progress = replace(progress, phase_start=0, branched_at=progress.step, skipped_in_a_row=0)
        progress = replace(progress, usual_loss=None, high_in_a_row=0, rollbacks=0)
        same_data = data["data.train"] == self.run.record().data.get("data.train")
        if same_data and config.data.seq_len == self.config.data.seq_len:
            return progress
        return progress.with_data_rewound()

    def warn_of_lr_jump(self, config: ResolvedConfig, steps: int) -> None:
        """Warn if the branch's first learning rate is well above the parent's last."""
        step, schedule, before = self.progress.step, self.schedule, self._current_lr
        after = config.optim.lr * Schedule(config.optim, steps, step).factor(step + 1)
        if step > schedule.warmup_end and after > 1.1 * before:
            logger.warning(f"the learning rate jumps from {before:.2g} to {after:.2g}; optim.lr sets it")

    def copy_into(self, folder: RunFolder, progress: Progress, steps: int) -> None:
        """Copy the checkpoint into the branch, which is then an ordinary run that needs no parent."""
        values = {**self.checkpoint.values(), "progress": asdict(progress), "steps": steps}
        self.checkpoint.copy_to(folder.checkpoints.at(progress.step), values, folder.own_files())

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.checkpoint.path)  # a checkpoint holds its run's config and record
