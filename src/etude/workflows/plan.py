"""`plan`: open the run as `train` would, write nothing, and work out what it would cost."""

import errno
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from etude.assembly.build import RunInputs
from etude.assembly.load_model import find_model
from etude.assembly.open_run import RunRequest, StartingPoint
from etude.assembly.resolve import is_confidential
from etude.assembly.unused_keys import list_hyperparameters
from etude.config.recipes import Recipe, check_code_reachable
from etude.config.schema import BACKEND_FAMILY, Config
from etude.config.settings import Settings, build_section, to_settings, with_settings
from etude.data.dataset import Dataset
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.extrapolation import ExtrapolatingBuilder
from etude.data.text.token_store import token_dtype
from etude.distributed.layouts import check_layout, describe_layout
from etude.distributed.parallelize import check_device_support
from etude.errors import ConfigError, InputError, ModelError
from etude.hf.backend.model import HFModel
from etude.hf.import_model import HubFormatModel
from etude.hf.inheritance import stated_dtype
from etude.hf.peft.import_adapter import AdapterModel
from etude.model.frozen import find_frozen_matrices, match_saved_dtypes, quantize
from etude.model.networks import Network
from etude.objectives.base import Objective
from etude.objectives.setup import FrozenModel
from etude.ops.storage import full_shape
from etude.planning.command import write_command
from etude.planning.disk import estimate_disk, nearest_existing
from etude.planning.dry_run import DryRun
from etude.planning.fake_tensors import FakeTensors
from etude.planning.machine import Bytes, Machine, MachineOptions, is_here, resident_bytes, resolve_machine
from etude.planning.memory import MemoryEstimator, Suggestion
from etude.planning.phase import RemainingPhase, Strategy
from etude.planning.result import Phase, Plan
from etude.planning.speed import estimate_time
from etude.reporting.redaction import hide_secrets
from etude.reporting.trackers import check_trackers
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.phase import TrainingPhase
from etude.training.state import count_parameters, saved_tensors
from etude.utils.extras import require_extra
from etude.utils.logging import confidential, logger, silenced
from etude.workflows.train import describe_data, describe_model

CorpusSize = int | dict[str, int]
_CORPUS_SIZE: TypeAdapter[CorpusSize | None] = TypeAdapter(Bytes | dict[str, Bytes] | None)
_SUGGESTED_RANK = 16
_IMPORTS_BYTES = resident_bytes()  # later the heap also holds what earlier plans and runs have freed


@dataclass(frozen=True)
class _WeightlessInputs(RunInputs):
    """Builds objectives without fetching or loading the weights of `model.pretrained`."""

    fakes: FakeTensors = field(default_factory=FakeTensors)

    def build_objective(self, phase: int = 0, starting: bool = False) -> Objective[Any, Any]:
        name, on_backend = self.config.model.pretrained, self.config.model.family == BACKEND_FAMILY
        with silenced():
            saved = find_model(name) if starting and name else None
        if not (name and saved) or (saved.is_local and not on_backend):  # its headers are checked
            with self.fakes if on_backend else nullcontext():  # `transformers` would draw whole weights
                return super().build_objective(phase, starting)
        config = saved.weightless_config()
        if saved.is_local:  # only its tensors say whether a re-saved T5 has an output layer of its own
            with suppress(ModelError):  # a folder may hold a config alone
                config = saved.starting_config()
        self.describe(name, saved, config)
        return self.build_objective(phase)

    def expect_dtypes(self, objective: Objective[Any, Any], checkpoint: Checkpoint | None) -> None:
        """Give the frozen weights the dtypes that the run would read: a checkpoint's, or its base model's."""
        if checkpoint:
            live, saved = saved_tensors(objective), checkpoint.tensors("weights")
            dtypes = {live[name]: saved[name].dtype for name in live.keys() & saved.keys()}
            match_saved_dtypes(find_frozen_matrices(objective), dtypes)
        elif name := self.config.model.pretrained:
            for network in objective.networks().values():
                self._expect_dtype_of(name, network)

    def _expect_dtype_of(self, name: str, network: Network) -> None:
        """Go by the model's config. A checkpoint's trained weights are in fp32, whatever it inherited."""
        frozen, dtype = find_frozen_matrices(network), stated_dtype(self.saved_configs[name])
        if not frozen or dtype == "float32":
            return
        if not Path(name).exists() or isinstance(self._find(name), HubFormatModel | AdapterModel):
            match_saved_dtypes(frozen, dict.fromkeys(frozen, getattr(torch, dtype)))

    def _open_frozen(self, key: str, headless: bool, name: str | None = None) -> FrozenModel:
        """Open it on a device that is here, since a teacher whose logits are stored has to run."""
        config = self.config
        config = config if is_here(config.train.device) else with_settings(config, {"train.device": "auto"})
        frozen = RunInputs._open_frozen(replace(self, config=config), key, headless, name)
        self._expect_dtype_of(name or to_settings(config)[key], frozen.network)
        return frozen


def plan(recipe: Recipe, machine: Mapping[str, Any], overwrite: bool, corpus_size: Any) -> Plan:
    """Return the plan of a run on the `machine` that the options of `etude plan` describe.

    With a `corpus_size`, `data.train` is a sample of a corpus of that size.
    """
    options = build_section(MachineOptions, machine, "machine.")
    if options.device:
        recipe = recipe.with_overrides({"train.device": options.device})
    with confidential(is_confidential(recipe.config())), torch.inference_mode(False), torch.enable_grad():
        return _plan(
            recipe, resolve_machine(options, recipe.config()), overwrite, _parse_corpus_size(corpus_size)
        )


def _plan(recipe: Recipe, machine: Machine, overwrite: bool, corpus_size: CorpusSize | None) -> Plan:
    before = resident_bytes()
    _check_command(recipe.config(), machine)
    request = _request_whole(recipe, corpus_size) if corpus_size else RunRequest(recipe, overwrite)
    folder, finished = request.folder, request.resumes and request.folder.finished
    if not finished:
        _check_writable(folder)
    inputs = _WeightlessInputs(**vars(request.prepare()))
    start = request.find_start(inputs, machine.processes)
    phases = _list_phases(start, inputs, folder, finished)
    resident = _IMPORTS_BYTES + max(0, resident_bytes() - before)

    config, objective = inputs.config, phases[0].objective
    if isinstance(network := objective.networks()["model"], HFModel):
        logger.info(network.describe_shortcuts(loaded=False))
    counts, asked = count_parameters(objective), Strategy.from_config(config, machine.processes)
    parallel = config.parallel.model_copy(update={"replicas": asked.count_replicas(machine)})
    check_layout(parallel, machine.processes, objective.setup.architecture, network.capabilities)
    example = None if config.data.confidential else phases[0].illustrate_next_example()
    tokens = [phase.tokens for phase in phases]
    rows, ranks = min(phase.batch_size for phase in phases), asked.data_parallel_size
    if rows < ranks:
        idle = f"{ranks - rows:,} of the {ranks:,} data-parallel ranks"
        logger.warning(f"train.batch_size={rows} leaves {idle} without a row")

    checkpoint = start.parent.checkpoint if start.parent else start.job.start
    machine = machine.for_run(objective, checkpoint)
    for phase in phases:
        inputs.expect_dtypes(phase.objective, checkpoint)
    dry_runs = [DryRun(phase, machine, inputs.fakes) for phase in phases]
    estimator = MemoryEstimator(dry_runs, machine, resident)
    # With auto, the run would lower its micro-batch until it fits.
    taken = estimator.fit_micro_batch(asked) if asked.micro_batch_size == "auto" else asked
    memory, fits = estimator.estimate(taken), estimator.fits(taken)
    suggestion = None if fits else estimator.suggest(asked, partial(_is_accepted, inputs))
    may_quantize = not (fits or config.model.quantize or checkpoint)
    nf4_suggestion = _suggest_nf4(inputs, estimator, asked) if may_quantize else None
    time = estimate_time(dry_runs, taken, machine, memory.total)
    summary = folder.summary() if finished else None
    hyperparameters = list_hyperparameters(config, request.builder, objective.setup.architecture)
    if corpus_size and not recipe.config().model.vocab_multiple:
        hyperparameters.pop("model.vocab_multiple", None)
    return Plan(
        folder=folder.path,
        status="finished" if finished else "begun" if start.job.start else "new",
        branches_from=start.parent.checkpoint.path if start.parent else None,
        data=_describe_whole(objective) if corpus_size else describe_data(objective),
        model=describe_model(objective),
        parameters=counts["total"],
        trained_parameters=counts["trained"],
        frozen_parameters=sum(full_shape(each).numel() for each in objective.parameters()) - counts["total"],
        step=summary.step if summary else start.progress.step,
        steps=summary.steps if summary else phases[-1].length.steps,
        tokens=summary.tokens if summary else start.progress.tokens + sum(each.number for each in tokens),
        tokens_left=sum(each.number for each in tokens),
        tokens_are_exact=all(each.exact for each in tokens),
        unit="frames" if objective.setup.architecture.audio else "tokens",
        epochs=phases[-1].epochs,
        sources=phases[-1].sources,
        phases=[_summarize_phase(phase, taken, machine) for phase in phases],
        optimizer=config.optim.name,
        hyperparameters={key: hide_secrets(value, key) for key, value in hyperparameters.items()},
        layout=describe_layout(parallel, machine.processes),
        machine=machine,
        memory=memory,
        fits=fits,
        suggestion=suggestion,
        nf4_suggestion=nf4_suggestion,
        disk=estimate_disk(dry_runs, folder, time.seconds),
        time=time,
        example=example,
        command=write_command(
            recipe, suggestion.settings if suggestion else {}, machine, overwrite, bool(corpus_size)
        ),
        corpus_store_bytes=_estimate_store_bytes(inputs.corpus) if corpus_size else None,
        confidential=config.data.confidential,
        dry_run_failure=next(filter(None, (run.failure for run in dry_runs)), None),
    )


def _parse_corpus_size(size: Any) -> CorpusSize | None:
    """Parse a size such as `500GB`; or one for each source, as a mapping or as `web=400GB,code=100GB`."""
    if isinstance(size, str) and "=" in size:
        size = {
            name.strip(): own.strip() for name, _, own in (part.rpartition("=") for part in size.split(","))
        }
    try:
        return _CORPUS_SIZE.validate_python(size)
    except ValidationError:
        raise ConfigError(
            "--corpus-size should be a size with its unit, such as 500GB, or one for each source, such as "
            "web=400GB,code=100GB."
        ) from None


def _request_whole(recipe: Recipe, size: CorpusSize) -> RunRequest:
    """Return the request for a new run on the corpus that `data.train` is a sample of."""

    def request_for(recipe: Recipe) -> RunRequest:
        request, config = RunRequest(recipe, overwrite=True), recipe.config()
        is_text = type(request.builder) is TextDatasetBuilder
        if not (is_text and config.data.packing and config.data.train) or config.train.branch_from:
            raise ConfigError(
                "--corpus-size is for a new run on packed text, with a sample of it as data.train."
            )
        request.builder = ExtrapolatingBuilder(config.data, size)
        return request

    inputs = request_for(recipe).prepare()
    if inputs.config.model.memory:
        raise ConfigError("--corpus-size is not for a model with memory, whose rows follow the text.")
    wanted = inputs.config.tokenizer.vocab_size or 0
    if inputs.corpus.tokenizer.vocab_size < wanted:  # the model is sized for the vocabulary of the whole
        logger.warning(f"The sample is too small for {wanted:,} tokens, so its counts of tokens are rough")
        recipe = recipe.with_overrides({"model.vocab_multiple": wanted})
    return request_for(recipe)


def _describe_whole(objective: Objective[Any, Any]) -> str:
    tokens = sum(objective.setup.corpus.train_sizes().values())
    vocabulary = objective.setup.architecture.vocab_size
    return f"about {float(f'{tokens:.3g}'):,.0f} tokens, going by the sample, vocabulary {vocabulary:,}"


def _estimate_store_bytes(corpus: Dataset) -> int:
    return sum(corpus.train_sizes().values()) * token_dtype(corpus.tokenizer.vocab_size).itemsize


def _check_command(config: Config, machine: Machine) -> None:
    """Make the checks that `train` makes before it looks for its run, but let the devices be absent."""
    if machine.processes > 1:
        check_code_reachable(config)
    if machine.is_here:
        check_device_support(config.train)
    if config.model.quantize:
        require_extra("quantize")
    check_trackers(config.log)


def _check_writable(folder: RunFolder) -> None:
    there = nearest_existing(folder.path)
    fault = errno.EACCES if there.is_dir() else errno.EEXIST if there == folder.path else errno.ENOTDIR
    if not (there.is_dir() and os.access(there, os.W_OK)):
        raise InputError(f"out: cannot write to {folder}: {os.strerror(fault)}.")


def _list_phases(
    start: StartingPoint, inputs: RunInputs, folder: RunFolder, finished: bool
) -> list[RemainingPhase]:
    """Return the phases that have steps left, or else the last one."""
    own = [TrainingPhase(start.job.objective, start.progress, inputs.build_objective)]
    while not own[-1].is_last:
        own.append(own[-1].following())
    phases = [RemainingPhase(phase, folder.micro_batch_size_file, is_over=finished) for phase in own]
    return [phase for phase in phases if phase.steps_left] or phases[-1:]


def _summarize_phase(phase: RemainingPhase, strategy: Strategy, machine: Machine) -> Phase:
    return Phase(
        number=phase.progress.phase + 1 if phase.config.phases else None,
        last_step=phase.length.steps,
        batch_size=phase.batch_size,
        first_batch_size=len(phase.length.batch_positions(phase.progress.cursor))
        if phase.length.ramp
        else phase.batch_size,
        seq_len=phase.objective.setup.seq_len,
        micro_batch_size=phase.micro_batch_size(strategy, machine),
        measures_micro_batch=phase.config.train.micro_batch_size == "auto",
        warmup_end=phase.schedule.warmup_end,
        decay_start=phase.schedule.last_step_before_decay,
    )


def _suggest_nf4(inputs: _WeightlessInputs, estimator: MemoryEstimator, asked: Strategy) -> Suggestion | None:
    """Return the keys with which the run would fit these devices in NF4, with LoRA if nothing is frozen."""
    model, added = inputs.config.model, Settings()
    has_teacher = bool(estimator.dry_runs[0].objective.frozen)
    if model.pretrained and not (model.lora.rank or model.freeze is not None or has_teacher):
        added["model.lora.rank"] = _SUGGESTED_RANK
        config = with_settings(inputs.config, added | {"model.lora.alpha": 2.0 * _SUGGESTED_RANK})
        inputs = replace(inputs, config=config)
    dry_runs = []
    for phase in (run.phase for run in estimator.dry_runs):
        try:
            with silenced():
                objective = inputs.build_objective(phase.objective.setup.phase, starting=True).train()
                # Not by the key, which would have a teacher whose logits are stored run again.
                if not sum(quantize(part) for part in objective.modules() if isinstance(part, Network)):
                    return None
        except ConfigError:  # the objective takes no LoRA
            return None
        inputs.expect_dtypes(objective, None)
        dry_runs.append(DryRun(phase.with_objective(objective), estimator.machine, inputs.fakes))
    found = replace(estimator, dry_runs=dry_runs).suggest(
        asked, partial(_is_accepted, inputs), more_devices=False
    )
    return found and replace(found, settings=added | {"model.quantize": "nf4"} | found.settings)


def _is_accepted(inputs: RunInputs, tensor: int, expert: int) -> bool:
    """Return whether the objective can be built with these sizes of tensor and expert parallelism."""
    config = with_settings(inputs.config, {"parallel.tensor": tensor, "parallel.expert": expert})
    try:
        if tensor * expert > 1:
            replace(inputs, config=config).build_objective()
    except ConfigError:
        return False
    return True
