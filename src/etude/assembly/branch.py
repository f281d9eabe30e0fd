"""Branches (`train.branch_from`): runs that start from another's checkpoint.

A branch takes over its parent's settings, optimizer, place in each source of the data, and learning rate.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from etude.assembly.architecture import derive_architecture
from etude.config.phases import lengthen_phases, list_phases
from etude.config.recipes import Recipe
from etude.config.schema import Config, ResolvedConfig
from etude.config.settings import (
    FREE_KEYS,
    LENGTH_KEYS,
    Settings,
    as_resolved,
    build_config,
    build_options,
    flatten,
    merge,
    phase_config,
    to_settings,
    with_settings,
)
from etude.config.user_code import portable_name
from etude.data.bookmark import Bookmark
from etude.data.sampler import Splits
from etude.errors import ConfigError
from etude.hf.pretrained import Pretrained, upgrade_saved_configs
from etude.model.long_context import context_defaults
from etude.objectives.base import Objective
from etude.objectives.registry import find_objective
from etude.optim.schedule import Schedule, Span
from etude.runs.checkpoint import MILESTONE, Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.phase import Handover, TrainingPhase
from etude.training.reader import Reader, go_on
from etude.training.state import Progress
from etude.utils.files import MANIFEST, display_path
from etude.utils.logging import logger

_FIXED_BY_THE_WEIGHTS = ("model.", "tokenizer.", "optim.name", "objective.name")
_ORDER_KEYS = ("data.weights", "data.restart")
_CONTEXT_KEYS = ("model.max_positions", "model.rope_theta", "model.rope_factor")  # which no weight fixes
_LEAVING_THE_PHASES = ("data.", "seed", "train.cooldown", "optim.schedule", "optim.warmup", "optim.restart")
_SWITCH_FINAL_LR_RATIO = 0.1  # where the switch_linear schedule ends


def inherit(recipe: Recipe, parent: Config) -> Config:
    """Return the user's settings over the parent's. Layout, logging and pauses are not inherited."""
    free = {key: value for key, value in to_settings(recipe.config()).items() if key in FREE_KEYS}
    typed = {key: value for key, value in recipe.typed.items() if value is not None}
    if portable_name(recipe.config().objective.name) == portable_name(parent.objective.name):
        typed.pop("objective.name", None)  # its file may have moved
    return build_config(merge(to_settings(parent) | free, typed))


def without_phases(recipe: Recipe) -> Recipe:
    """Return a branch's recipe without `phases` and the keys that they vary, which it takes from its parent.

    So the recipe file of a run with phases also serves for its branches.
    """
    phases = recipe.config().phases or ()
    varied = {key for phase in phases for key in ("phases", *flatten(phase))} - {"data.weights", *LENGTH_KEYS}
    return replace(recipe, typed={key: value for key, value in recipe.typed.items() if key not in varied})


class BranchParent:
    """The checkpoint that a run branches from.

    `config` is that of the checkpoint's phase, as a run of one phase that ends where its schedule does.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.run = RunFolder(checkpoint.path)  # a checkpoint holds its run's config and record
        self.progress: Progress = checkpoint.value("progress", Progress)
        progress, whole = self.progress, as_resolved(self.run.config())
        steps, self._bookmark = Handover.read(checkpoint)
        span = progress.schedule or Span(steps, progress.phase_start, progress.branched_at)
        config = phase_config(whole, progress.phase)
        # In a branch without phases, the index of the phase says which shuffle of the data it reads.
        self._shuffle = list_phases(whole)[progress.phase].shuffle if whole.phases else progress.phase
        self._whole, self._has_later_phases = whole, progress.phase + 1 < len(whole.phases or ())
        warmup = Schedule(config.optim, span).warmup_end - span.start
        changes: dict[str, Any] = {"optim.warmup": warmup, "optim.restart": None, "data.restart": None}
        if config.phases or config.train.cooldown:
            changes |= {"phases": None, "train.steps": span.end}
        self.config = with_settings(config, changes)
        self.schedule = Schedule(self.config.optim, span)
        self._reached = self.schedule.factor(max(progress.step, 1))

    @classmethod
    def find(cls, path: Path) -> "BranchParent":
        """Open a checkpoint, or for a run folder its last checkpoint before the decay, or else its latest."""
        if (path / MANIFEST).is_file():
            return cls(Checkpoint(path).verify())
        run = RunFolder(path)
        latest = run.checkpoints.latest() if run.exists else None
        if latest is None:
            around = RunFolder(path.parent.parent)
            steps = ", ".join(map(str, around.checkpoints.steps())) if around.exists else ""
            raise ConfigError(
                f"train.branch_from: {display_path(path)} is not a checkpoint, or a run that has one."
                + (f" That run has checkpoints at steps {steps}." if steps else "")
            )
        stable = cls(latest).schedule.last_step_before_decay
        if stable and stable in run.checkpoints.steps():
            return cls(run.checkpoints.at(stable).verify(stable))
        return cls(latest)

    def refuse_other_phases(self, recipe: Recipe) -> None:
        """Raise unless what `without_phases` takes out of the recipe is as the parent had it."""
        before, now = to_settings(self._whole), to_settings(inherit(recipe, self._whole))
        typed_before = self.run.record().typed
        if self._whole.train.branch_from:  # its own phases were made from the recipe's, with other lengths
            before["phases"] = now["phases"] if _vary_alike(before["phases"], now["phases"]) else None
        for key in sorted(recipe.typed.keys() - without_phases(recipe).typed.keys()):
            if now[key] not in (before.get(key), typed_before.get(key, before.get(key))):
                raise ConfigError(
                    f"A branch cannot be given phases. It takes them from train.branch_from, where {key} "
                    "differs from this recipe's. Add phases=null, which leaves out the recipe's own."
                )

    def config_for(self, recipe: Recipe) -> Config:
        """Return the branch's config. Its warm-up is the parent's, not a fraction of its own length."""
        config = inherit(recipe, self.config)
        parent_recipe = self.run.record().recipe
        if recipe.base and parent_recipe and recipe.base != parent_recipe:
            raise ConfigError(f"train.branch_from: that run's recipe is {parent_recipe}, not {recipe.base}.")
        defaults: dict[str, Any] = {}
        if _switches(recipe):
            lr = self.config.optim.lr * self._reached
            defaults |= {"optim.lr": lr, "optim.final_lr_ratio": _SWITCH_FINAL_LR_RATIO}
        if _own_weights(config) != _own_weights(self.config):  # they replace those of the parent's phase
            defaults["data.weights"] = None
        config = with_settings(config, {k: v for k, v in defaults.items() if recipe.typed.get(k) is None})
        if config.train.cooldown and config.optim.restart:
            raise ConfigError("train.cooldown falls from the rate reached, and optim.restart warms up again.")
        kind = find_objective(self.config.objective.name)
        fixed = (*_FIXED_BY_THE_WEIGHTS, *(f"objective.{name}" for name in kind.fixed_options))
        before, now = to_settings(self.config), to_settings(config)
        if config.objective.name == self.config.objective.name:  # as they are read, and not as typed
            now |= flatten(build_options(kind.Options, config).model_dump(mode="json"), "objective.")
        for key in now:
            is_free = key.endswith("dropout") or key in _CONTEXT_KEYS
            if key.startswith(fixed) and not is_free and now[key] != before.get(key):
                raise ConfigError(
                    f"{key} is {before.get(key)} in train.branch_from, and a branch cannot change it."
                )
        if any(now[key] != before[key] for key in _CONTEXT_KEYS):
            return self._with_longer_context(
                config, keeps_seq_len=recipe.typed.get("data.seq_len") is not None
            )
        return self._with_phases(recipe) or config

    def _with_phases(self, recipe: Recipe) -> Config | None:
        """Return a config with the parent's phases, if its schedule has more and the branch can too."""
        index, config = self.progress.phase, inherit(recipe, self._whole)
        if not self._has_later_phases or list_phases(self._whole)[index + 1].restarts_schedule:
            return None
        before = to_settings(self._whole)
        changed = {key for key, value in to_settings(config).items() if value != before.get(key)} - FREE_KEYS
        varied = {key for phase in config.phases or () for key in flatten(phase)}
        if changed & varied or any(key.startswith(_LEAVING_THE_PHASES) for key in changed):
            return None
        phases = lengthen_phases(self._whole, config, index, self.config.optim.warmup)
        return with_settings(config, {"phases": phases}) if phases else None

    def _with_longer_context(self, config: Config, keeps_seq_len: bool) -> Config:
        """Fill in the keys that follow from a change to the context, and by default train on all of it."""
        earlier = self.config.model
        if earlier.pretrained:
            base = Pretrained(
                upgrade_saved_configs(self.run.record().saved_configs, earlier)[earlier.pretrained], earlier
            )
            before = base.with_positions(base.architecture())
        else:
            before = derive_architecture(earlier, 1, self.config.data.seq_len)
        config = with_settings(config, context_defaults(config.model, before, earlier))
        context = config.model.max_positions or before.context
        if context > before.context and before.positions == "learned":
            raise ConfigError(
                "model.max_positions: a branch keeps the optimizer, so learned positions cannot grow. "
                "Use the finetune recipe, with that run as model.pretrained."
            )
        is_longer = context > before.context and not keeps_seq_len
        return with_settings(config, {"data.seq_len": context}) if is_longer else config

    def first_phase(self, config: Config) -> int:
        """Return the phase in which a branch with this config reads the data as its parent did."""
        return self.progress.phase if config.phases else self._shuffle

    def starting_progress(
        self, objective: Objective[Any, Any], splits: Splits[Any], data: dict[str, Any]
    ) -> Progress:
        """Return the branch's counters, all but its schedule. `data` has the fingerprints of its sources.

        Each source that the parent had goes on from where it was, unless it is now cut or shuffled in
        another way. `splits` are those of the `objective`, which is built for `first_phase`.
        """
        config, feed, parent = objective.setup.config, splits.train, self.progress.without_best()
        progress = replace(parent, branched_at=parent.step, schedule=None)
        progress = replace(progress, skipped_in_a_row=0, usual_loss=None, high_in_a_row=0, rollbacks=0)
        has_memory = bool(objective.initial_carry())
        if config.phases and self._bookmark:
            sources = range(len(self._bookmark.sources))
            return go_on(progress, self._bookmark, feed, sources, has_memory, shuffles=False)
        progress = replace(progress, phase=self._shuffle, phase_start=0, phase_cursor=0)
        before, now = self.run.record().data["data.train"], data["data.train"]
        reached = self._bookmark
        if reached is None and before == now and not config.data.weights:
            reached = Reader(feed, objective.setup.corpus, progress).bookmark(progress.cursor)
        origins = _match_sources(before, now)
        self._warn_of_changed_sources(config, origins)
        has_old_sources = any(origin is not None for origin in origins)
        if reached and (len(reached.sources), len(feed.source_epochs)) != (len(before), len(now)):
            origins = list(range(len(reached.sources))) if before == now else []  # the feed tells of none
        if reached is None or all(origin is None for origin in origins):
            if has_old_sources:
                logger.warning(
                    "train.branch_from has no record of its place in each source, so they start again, "
                    "and some of what it read will be read again"
                )
            return replace(progress.with_data_rewound(), phase=self._shuffle + 1, bookmark=Bookmark())
        rewinds = config.data.restart or config.data.seq_len != self.config.data.seq_len
        shuffles = rewinds or config.seed != self.config.seed
        moved = go_on(progress, reached, feed, origins, has_memory, shuffles)
        if moved is not progress and moved.bookmark:
            is_new = [not (source.place or source.epochs) for source in moved.bookmark.sources]
            moved = replace(moved, phase=self._shuffle + any(is_new), epochs_begun=0)
        if rewinds:
            return moved.with_data_rewound()
        return replace(moved, phase_cursor=-self._count_earlier_examples(config, splits, reached))

    def refuse_other_examples(self, config: Config, data: dict[str, Any]) -> None:
        """Raise unless the branch, whose sources have the fingerprints `data`, has its parent's examples."""
        before, now = to_settings(self.config), to_settings(config)
        keys = (
            key for key in now if key.startswith("data.") and key not in {*FREE_KEYS, *data, *_ORDER_KEYS}
        )
        changed = [key for key, value in data.items() if value != self.run.record().data.get(key)]
        if changed := [*changed, *(key for key in keys if now[key] != before[key])]:
            raise ConfigError(
                f"{changed[0]} differs from that of train.branch_from, but {config.objective.name} keeps "
                "what it found for each row. Start a new run, with that one as model.pretrained."
            )

    def _count_earlier_examples(self, config: Config, splits: Splits[Any], reached: Bookmark) -> int:
        """Return what was read before a phase last reset the cursor, which a branch's length includes."""
        progress = self.progress
        if not (progress.earlier_tokens and (self._whole.phases or progress.phase_cursor < 0)):
            return 0
        if config.train.epochs:
            return round(reached.epochs * splits.train.epoch_size) - reached.cursor
        return round(progress.earlier_tokens / splits.tokens_per_example)

    def _warn_of_changed_sources(self, config: Config, origins: Sequence[int | None]) -> None:
        """Warn of each source that is where the parent had it, but with other content, and so is new."""
        paths = {source.path for source in self.config.data.train or ()}
        counts_own = config.train.tokens or config.train.epochs
        length = " The run's length counts from here." if counts_own and set(origins) == {None} else ""
        for source, origin in zip(config.data.train or (), origins, strict=False):
            if origin is None and source.path in paths:
                logger.warning(
                    f"{source.name or source.path} has changed since train.branch_from, so it is read from "
                    f"its beginning, and what the parent read of it will be read again.{length} "
                    "To go on in it, put it back as it was, and name new files as another source"
                )

    def refuse_longer_last_mixture(self, recipe: Recipe, config: Config, steps: int) -> None:
        """Refuse to give all the steps of a longer branch to a mixture that was meant for the run's end."""
        is_inherited = self._whole.phases and not config.phases and "data.weights" not in recipe.typed
        is_longer = steps > self.schedule.span.end and not config.train.cooldown
        if is_inherited and is_longer and config.data.weights and self.progress.phase:
            raise ConfigError(
                f"train.branch_from is within phase {self.progress.phase + 1}, so every further step would "
                "have that phase's data.weights. Branch from a checkpoint up to step "
                f"{self.progress.phase_start:,}, or give the branch data.weights of its own."
            )

    def schedule_for(self, recipe: Recipe, config: ResolvedConfig, steps: int) -> Span:
        """Return the span of the branch's schedule, which starts at the learning rate that was reached.

        That is the schedule of a run of the branch's length where it passes through that rate, and else a
        cool-down. Only a branch that asks for another rate gets one.
        """
        step, optim, before = self.progress.step, config.optim, self.schedule
        own = Span(steps, before.span.start, step)
        cooldown = replace(own, reached=self._reached)
        if optim.restart:
            return replace(own, start=step)
        if _switches(recipe) or not step:
            return own
        if config.train.cooldown:
            return cooldown
        turns_constant = optim.schedule == "constant" != before.config.schedule
        # A finished run has no rate left to go on at, and naming its folder asks for the longer run.
        is_finished = RunFolder(Path(str(recipe.config().train.branch_from))).finished
        warms_up_longer = Schedule(optim, own).warmup_end > max(step, before.warmup_end)
        if turns_constant or warms_up_longer or is_finished:
            return own
        if step < before.warmup_end and steps < before.span.end:
            return cooldown
        for span in (before.span, own) if steps == before.span.end else (own,):
            if math.isclose(Schedule(optim, span).factor(step), self._reached):
                return span
        return cooldown

    def announce(self, branch: TrainingPhase) -> None:
        """Say where the branch starts, and warn of what its user may not expect."""
        logger.info(f"Branching from {display_path(self.checkpoint.path)}")
        step, config, schedule = self.progress.step, branch.config, branch.schedule
        before, after = self.config.optim.lr * self._reached, config.optim.lr * schedule.factor(step + 1)
        if step >= max(self.schedule.warmup_end, schedule.warmup_end) and after > 1.1 * before:
            logger.warning(
                f"the learning rate jumps from {before:.2g} to {after:.2g}. "
                "optim.restart=true warms it up again, and train.cooldown goes on from the rate reached"
            )
        if schedule.span.reached is not None:
            news = f"from {after:.2g}, the learning rate reached there, until step {schedule.span.end:,}"
            if config.train.cooldown or schedule.span.reached == 1:
                logger.info(f"Cooling down {news}")
            else:
                logger.warning(f"it cools down {news}. optim.restart=true warms up to optim.lr instead")
        if self._has_later_phases and not config.phases:
            logger.warning(f"it stays in its parent's phase {self.progress.phase + 1}, and has no later ones")

    def copy_into(self, folder: RunFolder, branch: TrainingPhase) -> None:
        """Copy the checkpoint into the branch, which is then an ordinary run that needs no parent."""
        progress = branch.progress
        values = self.checkpoint.values() | {"progress": asdict(progress), "steps": branch.length.steps}
        values |= {"bookmark": asdict(branch.reader.bookmark(progress.cursor)), MILESTONE: False}
        self.checkpoint.copy_to(folder.checkpoints.at(progress.step), values, folder.own_files())


def _switches(recipe: Recipe) -> bool:
    """Return whether the command asks for `switch_linear`. A branch of such a branch only inherits it."""
    return recipe.typed.get("optim.schedule") == "switch_linear"


def _vary_alike(inherited: list[Settings] | None, given: list[Settings] | None) -> bool:
    """Return whether a branch that was given these phases could have come to have the `inherited` ones."""

    def settings(phases: list[Settings]) -> list[Settings]:
        return [flatten(phase) | {"share": None, "optim.warmup": None} for phase in phases]

    return inherited is None or settings(inherited) == settings(given or [])


def _own_weights(config: Config) -> list[float | None]:
    return [source.weight for source in config.data.train or ()]


def _match_sources(before: list[Any], now: list[Any]) -> list[int | None]:
    """Return for each source its index among those `before`, by its fingerprint without the weight."""
    unmatched = {index: [digest, *more] for index, (digest, _, *more) in enumerate(before)}
    origins = list[int | None]()
    for digest, _, *more in now:
        origins.append(next((index for index, each in unmatched.items() if each == [digest, *more]), None))
        unmatched = {index: each for index, each in unmatched.items() if index != origins[-1]}
    return origins
