"""Opening a run: finding the folder that a command means, and starting, resuming or branching it there."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from etude.assembly.branch import BranchParent, inherit, without_phases
from etude.assembly.build import RunInputs, open_data
from etude.assembly.identity import RUNS, RunIdentity, resume_config, typed_settings
from etude.assembly.mirror import RunMirror
from etude.assembly.resolve import (
    apply_recipe_defaults,
    check_config,
    resolve,
)
from etude.assembly.scoring import check_tasks
from etude.assembly.splits import keep_own_split, keep_parents_split
from etude.assembly.unused_keys import chosen_settings, refuse_unused_keys
from etude.config.phases import refuse_keys_of_later_stages
from etude.config.recipes import Recipe
from etude.config.schema import Config, ResolvedConfig
from etude.config.settings import as_resolved, to_settings, with_settings
from etude.data.io.cache import Cache
from etude.data.io.downloads import set_download_cache
from etude.distributed.environment import is_restart
from etude.distributed.layouts import check_layout
from etude.errors import ConfigError
from etude.hf.pretrained import upgrade_saved_configs
from etude.objectives.base import Objective
from etude.runs.checkpoint import Checkpoint
from etude.runs.record import RunRecord
from etude.runs.run_folder import RunFolder
from etude.training.phase import TrainingPhase, check_feed
from etude.training.ramp import check_ramp, check_ramp_rises
from etude.training.state import Progress, list_exports, saved_tensors
from etude.utils.files import PICTURES, PREDICTIONS, display_path, remove
from etude.utils.logging import logger, silenced


@dataclass
class Job:
    """A run that is ready to train: its inputs, its objective, and the checkpoint to start from, if any."""

    inputs: RunInputs
    objective: Objective[Any, Any]  # for the phase that the run is in
    start: Checkpoint | None

    @classmethod
    def starting_from(cls, start: Checkpoint | None, inputs: RunInputs) -> "Job":
        """Build the objective of the phase that the checkpoint is in, or of the first."""
        if start is None:
            with silenced():
                return cls(inputs, inputs.build_objective(0, starting=True), None)
        return cls(inputs, inputs.build_objective(start.value("progress", Progress).phase), start)

    @property
    def config(self) -> ResolvedConfig:
        """The run's resolved config."""
        return self.inputs.config

    def take_objective(self) -> Objective[Any, Any]:
        """Return the objective and let go of it, so that its memory is freed when its phase ends."""
        return vars(self).pop("objective")


class StartingPoint(NamedTuple):
    """Where training would begin, once every check has passed."""

    job: Job  # with a `start` only if the run has a checkpoint of its own
    progress: Progress
    parent: BranchParent | None = None


class RunRequest:
    """The run that a command asks for. Only `open` changes its folder, so `plan` uses the other methods."""

    def __init__(self, recipe: Recipe, overwrite: bool, launchers: Sequence[str] = ()) -> None:
        self._overwrite, self._launchers = overwrite, list(launchers)
        set_download_cache(Cache(recipe.config().data.cache), report_here=True)
        given = apply_recipe_defaults(recipe)
        recipe = without_phases(given) if given.config().train.branch_from else given
        self._recipe, config = recipe, check_config(recipe.config())
        mirror = config.checkpoint.mirror
        self._mirror = RunMirror(mirror, overwrite, self._launchers) if mirror else None
        self._parent: BranchParent | None = None
        branch_from = config.train.branch_from
        if not branch_from:
            refuse_keys_of_later_stages(config)
            self._locate(recipe, config)
        elif overwrite or not self._find_branch(recipe, config):
            self._parent = BranchParent.find(Path(branch_from))
            self._parent.refuse_other_phases(given)
            self._locate(recipe, check_config(self._parent.config_for(recipe)))

    def _locate(self, recipe: Recipe, config: Config) -> None:
        """Find the data, and from its content and the settings the run's identity and its folder."""
        check_ramp(config.train.ramp)
        self.builder = open_data(config)
        self.identity = RunIdentity.from_recipe(recipe, config, self.builder)
        path = Path(config.out or self.identity.default_folder(recipe.name, self.builder.name))
        self.folder = RunFolder(path)
        self._config = with_settings(config, {"out": path})

    def _find_branch(self, recipe: Recipe, config: Config) -> bool:
        """Try to locate a branch that has begun, without its parent, which may have been pruned since."""
        for path in [Path(config.out)] if config.out else sorted(RUNS.absolute().glob("*")):
            run = RunFolder(path)
            if run.begun and (config.out or run.record().typed == typed_settings(recipe, config)):
                self._locate(recipe, check_config(inherit(recipe, run.config())))
                if self.folder.path == path:
                    return True
        if self._mirror and self._mirror.has_checkpoint:
            with self._mirror.fetch_record() as mirrored:
                if mirrored and mirrored.record().typed == typed_settings(recipe, config):
                    self._locate(recipe, check_config(inherit(recipe, mirrored.config())))
                    return True
        return False

    @property
    def resumes(self) -> bool:
        """Whether the run in the folder resumes. After a launcher's restart it does despite `overwrite`."""
        if not self.folder.begun or not self._overwrite:
            return self.folder.begun
        return is_restart(self.folder.record().launchers, self._launchers)

    def open(self, locks: ExitStack, world_size: int) -> Job | None:
        """Lock the run folder, and mirror it, until `locks` closes. Return None if the run is finished."""
        if self._is_finished() and not self._mirror:
            return None
        locks.enter_context(self.folder.locked())
        if self._mirror:
            refuse_changes = partial(self.identity.refuse_changes, self._config)
            self._mirror.reconcile(self.folder, self.resumes, refuse_changes)
        # Another command may have finished the run before this one got the lock.
        job = None if self._is_finished() else self._start_job(world_size)
        if self._mirror:
            self._mirror.attach(self.folder, locks)
        return job

    def _start_job(self, world_size: int) -> Job:
        job, progress, parent = self.find_start(self.prepare(), world_size)
        if self.resumes:
            if self.folder.finished:  # but for its test, which a kill from here on must not lose
                remove(self.folder.summary_file)
            self.folder.write_config(job.config)
        else:
            data = job.inputs.corpus
            self.folder.create(self._new_record(job), job.config, data.tokenizer, data.split.path)
        if job.start:
            logger.info(f"Resuming from {display_path(job.start.path)}")
        if parent is None:
            return job
        phase = TrainingPhase(job.objective, progress, job.inputs.build_objective)
        parent.copy_into(self.folder, phase)
        parent.announce(phase)
        return Job.starting_from(self.folder.checkpoints.at(progress.step), job.inputs)

    def prepare(self) -> RunInputs:
        """Tokenize the data, and return it with the config: resolved now, stored, or the parent's."""
        if self.resumes:
            self.identity.refuse_changes(self._config, self.folder)
            config = resume_config(self.folder, self._config)
            run, tokenizer, builder = self.folder, self.folder.tokenizer, self.builder.with_config(config)
            keep_own_split(builder, run, config)
        elif self._parent:
            config = with_settings(self._config, {"train.branch_from": self._parent.checkpoint.path})
            run, builder = self._parent.run, self.builder.with_config(config)
            tokenizer = run.path
            keep_parents_split(builder, config, run)
        else:
            return RunInputs(*resolve(self._recipe, self._config, self.builder), saved_configs={})
        data = builder.tokenize(builder.load_tokenizer(tokenizer))
        saved_configs = upgrade_saved_configs(run.record().saved_configs, config.model)
        return RunInputs(as_resolved(config), data, saved_configs)

    def _is_finished(self) -> bool:
        if self.resumes:
            self.identity.refuse_changes(self._config, self.folder)
        return self.resumes and self.folder.finished and not self._awaits_test()

    def _awaits_test(self) -> bool:
        """Return whether the command asks for the test scores that a finished run was told to leave out."""
        stored, summary = self.folder.config(), self.folder.summary()
        if stored.eval.test or not (self._config.eval.test and stored.data.test and summary):
            return False
        if any(key.startswith("test/") for key in summary.metrics):
            return False
        if not {summary.step, summary.best_step} <= set(self.folder.checkpoints.steps()):
            raise ConfigError(
                f"The run in {self.folder} is finished, but has not scored data.test, and the checkpoints "
                "that it would need are gone. Use `etude eval` on its model, or set eval.test=false."
            )
        return True

    def find_start(self, inputs: RunInputs, world_size: int) -> StartingPoint:
        """Build the objective and make every check, all before the folder is written and a run replaced."""
        config = inputs.config
        start = self.folder.checkpoints.latest() if self.resumes else None
        if start:
            job = Job.starting_from(start, inputs)
            _check_layout(config, world_size, job.objective)
            check_tasks(config, job.objective.as_model(), self.builder.train_files)
            return StartingPoint(job, start.value("progress", Progress))
        if config.train.branch_from:
            point = self._branch_point(inputs, Path(config.train.branch_from), world_size)
        else:
            point = _first_point(inputs, world_size)
        check_tasks(config, point.job.objective.as_model(), self.builder.train_files)
        if not self.resumes:
            for name in () if point.parent else inputs.saved_configs:
                if self.folder.would_replace(Path(name)):
                    raise ConfigError(
                        f"The run starts from {name}, which it would replace. Give it another out."
                    )
            self.folder.refuse_foreign_files(_exports(point.job.objective))
        return point

    def _branch_point(self, inputs: RunInputs, path: Path, world_size: int) -> StartingPoint:
        parent, config = BranchParent.find(path), inputs.config
        objective = inputs.build_objective(parent.first_phase(config))
        _check_layout(config, world_size, objective)
        chosen = chosen_settings(self._recipe, parent.config)
        refuse_unused_keys(chosen, config, self.builder, objective.setup.architecture)
        if any(key.startswith("train.ramp.") for key in chosen):
            check_ramp_rises(config.train)
        if parent.checkpoint.path.resolve().is_relative_to(self.folder.path.resolve()):
            raise ConfigError(f"train.branch_from is inside out={self.folder}. Give the branch another out.")
        if objective.fixed_data:
            parent.refuse_other_examples(objective.setup.config, self.identity.data)
        parent.checkpoint.check_fit("weights", saved_tensors(objective))
        with silenced():  # the parent has said all that there is to say of the splits
            splits = objective.splits()
        check_feed(objective, splits.train)
        progress = parent.starting_progress(objective, splits, self.identity.data)
        if progress.phase != objective.setup.phase:
            objective = inputs.build_objective(progress.phase)
        steps = TrainingPhase(objective, progress, inputs.build_objective).schedule.span.end
        if steps <= progress.step:
            raise ConfigError(
                f"train.branch_from is at step {progress.step}. Give train.steps a number above that, "
                "train.tokens or train.epochs a total beyond it, or train.cooldown the steps to go."
            )
        parent.refuse_longer_last_mixture(self._recipe, config, steps)
        progress.schedule = parent.schedule_for(self._recipe, objective.setup.config, steps)
        return StartingPoint(Job(inputs, objective, None), progress, parent)

    def _new_record(self, job: Job) -> RunRecord:
        return RunRecord(
            **asdict(self.identity),
            settings=to_settings(job.config),
            exports=_exports(job.objective),
            saved_configs=job.inputs.saved_configs,
            launchers=self._launchers,
            split=job.inputs.corpus.split.digest,
        )


def _first_point(inputs: RunInputs, world_size: int) -> StartingPoint:
    """Return the start of a run that is no branch. A mistake in any of its phases shows now."""
    objective = inputs.build_objective(0, starting=True)
    _check_layout(inputs.config, world_size, objective)
    phases, ramp = objective.setup.phases, inputs.config.train.ramp
    check_ramp_rises(max((each.config.train for each in phases), key=lambda train: train.batch_size))
    check_feed(objective, objective.splits().train)
    for index, phase in enumerate(phases[1:], 1):
        later = inputs.build_objective(index)
        _check_same_tensors(objective, later)
        if ramp.is_on:
            with silenced():
                check_feed(later, later.splits().train)
        if phase.shuffle == index:
            logger.info(f"Phase {index + 1} shuffles the data anew, and may read what earlier phases read")
    return StartingPoint(Job(inputs, objective, None), Progress())


def _exports(objective: Objective[Any, Any]) -> list[str]:
    optional = {PREDICTIONS: objective.predicts, PICTURES: objective.draws}
    return list_exports(objective) + [name for name, is_written in optional.items() if is_written]


def _check_layout(config: Config, world_size: int, objective: Objective[Any, Any]) -> None:
    capabilities = objective.networks()["model"].capabilities
    check_layout(config.parallel, world_size, objective.setup.architecture, capabilities)


def _check_same_tensors(first: Objective[Any, Any], later: Objective[Any, Any]) -> None:
    before, after = (
        {name: tensor.shape for name, tensor in saved_tensors(each).items()} for each in (first, later)
    )
    if before != after:
        raise ConfigError(f"Phase {later.setup.phase + 1} in phases changes the shape of the networks.")
