"""`etude train`: rank 0 opens the run and tells the other ranks about it, and each runs a `Trainer`."""

import gc
import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from etude.assembly.build import load_run_inputs
from etude.assembly.load_model import load_model
from etude.assembly.open_run import Job, RunRequest
from etude.assembly.resolve import is_confidential
from etude.assembly.scoring import build_tasks
from etude.config import user_code
from etude.config.recipes import Recipe, check_code_reachable
from etude.config.schema import Config
from etude.config.settings import build_config, to_settings
from etude.data.audio.features import input_features
from etude.data.io.cache import ChangeDetector
from etude.data.io.sharing import use_share
from etude.distributed.context import DistributedContext
from etude.distributed.device import (
    configure_torch,
    find_device,
    is_large_and_quantized,
    pin_cores,
)
from etude.distributed.environment import THIS_PROCESS, Signals, find_launchers, under_torchrun
from etude.distributed.launch import join_torchrun, launch_local
from etude.distributed.layouts import describe_layout, process_count
from etude.distributed.parallelize import check_device_support
from etude.distributed.watchdog import RecoverableError
from etude.errors import ConfigError, InputError
from etude.inference.model import Model
from etude.model.config import WAVE
from etude.objectives.base import Objective
from etude.reporting.html.run_page import ReportFile
from etude.reporting.model_card import write_run_card
from etude.reporting.tensorboard import Pictures, TensorBoard
from etude.reporting.trackers import build_trackers, check_trackers
from etude.reporting.verdict import judge_finished_run
from etude.runs.checkpoint import Checkpoint
from etude.runs.record import History, MetricsFiles
from etude.runs.run_folder import RunFolder
from etude.training.callbacks import Callback, build_callbacks
from etude.training.micro_batch_size import explain_out_of_memory
from etude.training.state import count_parameters, list_exports, training_dtype, write_export
from etude.training.trainer import Trainer
from etude.utils.extras import require_extra
from etude.utils.files import PICTURES, atomic_folder, display_path, read_json_lines
from etude.utils.formatting import format_count, format_number, to_one_line
from etude.utils.logging import MessageHandler, cancellable, confidential, log_to, logger, silenced
from etude.utils.metrics import MetricLogger
from etude.utils.summary import Finding, Summary, Verdict
from etude.workflows.multiprocess import WORKER, broadcast_failure
from etude.workflows.prepare import asking_for_help, help_until_command, torchrun_share

_METRICS_IN_REPR = 4


@dataclass(frozen=True, repr=False)
class RunResult:
    """How a call to `train` ended. It can be passed wherever a MODEL is expected."""

    folder: Path
    status: str  # finished or paused
    step: int
    steps: int
    # For a pause: stop_at, max_minutes, signal or interrupt. For an early finish: patience or callback.
    reason: str | None
    best_step: int | None
    metrics: dict[str, float]  # the `valid/` and `test/` metrics of the run's model
    details: dict[str, Any]  # and what is no single number, such as `valid/confusion`
    device: str  # cpu, cuda or mps
    trained: bool  # False if the run was finished already
    kind: str | None  # of the model that was trained: causal, masked and so on
    objective: str | None
    split: bool  # whether its weights were sharded between ranks
    confidential: bool = False  # whether nothing of its data may be shown
    stderrs: dict[str, float] = field(default_factory=dict)  # of the metrics, where there was enough data
    verdict: Verdict | None = None  # of a finished run: its scores beside the start's and a baseline's

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        parts = [f"{key} {format_number(value)}" for key, value in self.metrics.items()]
        if len(parts) > _METRICS_IN_REPR:
            parts[_METRICS_IN_REPR:] = ["..."]
        parts += [each.title for each in self._findings if each.level != "note"]
        parts.insert(0, f"{display_path(self.folder)}: {self._outcome}")
        return to_one_line(f"<RunResult {', '.join(parts)}>")

    def _repr_html_(self) -> str:
        """Return the outcome, the scores and the findings, for a notebook."""
        folder = html.escape(to_one_line(display_path(self.folder)))
        heading = f"<code>{folder}</code>: {html.escape(self._outcome)}"
        if self.report.is_file():
            link = quote(Path(display_path(self.report)).as_posix())
            heading += f' (<a href="{link}" target="_blank">report</a>)'
        verdict, rows = self.verdict or Verdict("loss"), ""
        for key, value in self.metrics.items():
            texts = [format_number(of[key]) if key in of else "" for of in (verdict.baseline, verdict.start)]
            texts.append(format_number(value, self.stderrs.get(key)))
            cells = "".join(f"<td>{text}</td>" for text in texts)
            rows += f"<tr><th>{html.escape(to_one_line(key))}</th>{cells}</tr>"
        header = "<tr><td></td><th>baseline</th><th>start</th><th>model</th></tr>"
        findings = "".join(
            f"<p><strong>{html.escape(to_one_line(each.title))}.</strong> "
            f"{html.escape(to_one_line(f'{each.evidence} {each.remedy}'))}</p>"
            for each in self._findings
        )
        return f"<p>{heading}</p>" + (f"<table>{header}{rows}</table>" if rows else "") + findings

    @cached_property
    def model(self) -> Model:
        """The run's best model, or a paused run's latest. It is loaded at its first use."""
        with silenced():
            return load_model(str(self.folder), self.device)

    @property
    def report(self) -> Path:
        """The path of the run's HTML report."""
        return RunFolder(self.folder).report_file

    def curve(self, key: str) -> dict[int, float | None]:
        """Return a logged metric, such as `train/loss`, by step. None is a value that was not finite."""
        rows = read_json_lines(RunFolder(self.folder).metrics_file)
        return {row["step"]: row[key] for row in rows if key in row}

    @property
    def _findings(self) -> list[Finding]:
        return self.verdict.findings if self.verdict else []

    @property
    def _outcome(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        best = f", best at {self.best_step:,}" if self.best_step not in (None, self.step) else ""
        return f"{self.status}{reason} at step {self.step:,} of {self.steps:,}{best}"


def _build_result(
    folder: RunFolder,
    summary: Summary | None,
    context: DistributedContext,
    objective: Objective[Any, Any] | None = None,
) -> RunResult:
    """Return the result that a summary stands for. There is no objective if the run was finished already."""
    assert summary is not None
    return RunResult(
        folder.path,
        summary.status,
        summary.step,
        summary.steps,
        summary.reason,
        summary.best_step,
        summary.metrics,
        summary.details,
        context.device.type,
        trained=objective is not None,
        kind=objective.networks()["model"].kind if objective else None,
        objective=objective.setup.config.objective.name if objective else None,
        split=context.shards_weights,
        confidential=objective is not None and objective.setup.config.data.confidential,
        stderrs={key: spread.stderr for key, spread in summary.spreads.items()},
        verdict=summary.verdict,
    )


@dataclass(frozen=True)
class TrainOptions:
    """What a caller gives to `train` beside the recipe."""

    signals: Signals
    display: MetricLogger = field(default_factory=MetricLogger)
    overwrite: bool = False
    callbacks: Sequence[Callback] = ()  # those of the recipe that were given as objects
    publish: bool = True  # if false, the run writes no report or export, and tells no tracker


def train(recipe: Recipe, options: TrainOptions) -> RunResult:
    """Start or resume the recipe's run, and train until it finishes or pauses.

    After an error whose cause has been removed, such as too large a micro-batch, all ranks start again.
    """
    while True:
        try:
            return _train_once(recipe, options)
        except RecoverableError as error:
            if under_torchrun():  # which restarts its processes itself
                raise
            cause = str(error).partition(". ")[0].rstrip(".")
            logger.warning(f"{cause}. Starting again from the last checkpoint")
        options = replace(options, overwrite=False)
        gc.collect()


def _train_once(recipe: Recipe, options: TrainOptions) -> RunResult:
    """Start or join the ranks, open the run, attach its loggers, and train."""
    config = recipe.config()
    warnings: list[str] = []  # from before there is a history to hold them
    with ExitStack() as stack:
        stack.enter_context(confidential(is_confidential(config)))
        if under_torchrun():
            context = stack.enter_context(join_torchrun(config.train.device))
            context.heartbeat.timeout = 60 * config.parallel.timeout_minutes
            started_by = {name for names in context.all_gather(find_launchers()) for name in names}
            stack.enter_context(use_share(torchrun_share()))
            if not context.is_rank_zero:
                request = partial(RunRequest, recipe, options.overwrite, sorted(started_by))
                return train_as_worker(
                    help_until_command(context, options.signals, request), context, options
                )
            with broadcast_failure(context), asking_for_help(context):
                folder, job = _open_run(recipe, options, warnings, stack, context.world_size, started_by)
        else:
            processes = count_ranks_to_start(config)
            folder, job = _open_run(recipe, options, warnings, stack, processes, find_launchers())
            size, offload = (processes, config.parallel.offload) if job else (1, False)
            context = stack.enter_context(launch_local(size, config.train.device, WORKER, grouped=offload))
        context.broadcast({"name": "train", "folder": str(folder.path), "job": job and _job_to_json(job)})
        if job is None:
            return _build_result(folder, folder.summary(), context)
        logger.info(_describe_run(job, folder, context))
        loggers = _build_loggers(job.objective, folder, options.publish)
        history = History(folder.history_file)
        for message in warnings:
            history.add_warning(message)
        stack.enter_context(log_to(MessageHandler(history.add_warning)))
        for each in reversed(loggers):
            stack.callback(each.close)
        changes = ChangeDetector(job.inputs.corpus.files_in_use(job.config.data))
        export = partial(_export, folder) if options.publish else None
        return _fit(job, folder, context, options, [*loggers, options.display], changes.check, export)


def train_as_worker(
    command: Mapping[str, Any], context: DistributedContext, options: TrainOptions
) -> RunResult:
    """Do the part of a rank other than 0, in the run that rank 0 has opened and described in `command`."""
    folder, described = RunFolder(Path(command["folder"])), command["job"]
    if described is None:
        return _build_result(folder, folder.summary(), context)
    config, start = build_config(described["settings"]), described["start"]
    with silenced():
        try:
            user_code.allow(described["code"])
            inputs = load_run_inputs(config, described["model_paths"])
            job = Job.starting_from(start and Checkpoint(Path(start)), inputs)
        except InputError as error:
            error.local = True
            raise
        return _fit(job, folder, context, options)


def _open_run(
    recipe: Recipe,
    options: TrainOptions,
    warnings: list[str],
    stack: ExitStack,
    processes: int,
    started_by: Iterable[str],
) -> tuple[RunFolder, Job | None]:
    """Check the config, and lock and prepare the run folder. There is no job if the run has finished."""
    config = recipe.config()
    asked = config.parallel.processes or processes
    if asked != processes:
        raise ConfigError(f"parallel.processes={asked}, but torchrun started {processes}. Leave the key out.")
    check_device_support(config.train)
    if config.model.quantize:
        require_extra("quantize")
    check_trackers(config.log)
    with log_to(MessageHandler(warnings.append)), cancellable(options.signals.raise_if_received):
        request = RunRequest(recipe, options.overwrite, [THIS_PROCESS, *sorted(started_by)])
        return request.folder, request.open(stack, processes)


def count_ranks_to_start(config: Config) -> int:
    """Return how many ranks the run has outside torchrun, and check that this machine can start them."""
    device = find_device(config.train.device, 0, config.parallel.processes or 1)
    processes = process_count(config.parallel, device)
    find_device(config.train.device, 0, processes)
    if processes > 1:
        check_code_reachable(config)
    return processes


def _job_to_json(job: Job) -> dict[str, Any]:
    return {
        "settings": to_settings(job.config),
        "start": job.start and str(job.start.path),
        "model_paths": job.inputs.model_paths,
        "code": user_code.allowed_names(),
    }


def _fit(
    job: Job,
    folder: RunFolder,
    context: DistributedContext,
    options: TrainOptions,
    metric_loggers: Sequence[MetricLogger] = (),
    check_data: Callable[[], None] = lambda: None,
    export: Callable[[Objective[Any, Any], Summary], None] | None = None,
) -> RunResult:
    """Set up this rank's meshes, cores and threads, and run the trainer."""
    config, start = job.config, job.start
    context.heartbeat.timeout = 60 * config.parallel.timeout_minutes
    context.heartbeat.remedy = " The same command resumes from the last checkpoint."
    context = context.with_meshes(config.parallel)
    callbacks = build_callbacks(config.callbacks, options.callbacks)
    sharing = 1 if under_torchrun() else context.world_size
    quantized_on_cpu = context.device.type == "cpu" and is_large_and_quantized(job.objective.parameters())
    frugal = context.shards_weights or context.context_parallel_size > 1 or quantized_on_cpu
    with (
        confidential(config.data.confidential),
        explain_out_of_memory(),
        pin_cores(context, config.train.threads),
        configure_torch(context.device, config.train, sharing, frugal),
    ):
        trainer = Trainer(
            job.take_objective(),
            start,
            folder,
            context,
            options.signals,
            job.inputs.build_objective,
            callbacks,
            metric_loggers,
            check_data,
            judge_finished_run,
            export,
            build_tasks(config),
        )
        return _build_result(folder, trainer.fit(), context, trainer.objective)


def _build_loggers(objective: Objective[Any, Any], folder: RunFolder, publish: bool) -> list[MetricLogger]:
    """Return the metric loggers in order: the trackers and the report read what those before them write."""
    files = MetricsFiles(folder.metrics_file, folder.details_file)
    if not publish:
        return [files]
    board = TensorBoard(folder.tensorboard)
    return [
        files,
        board,
        Pictures(folder.path / PICTURES if objective.draws else None, board),
        *build_trackers(objective.setup.config, folder),
        ReportFile(folder.path),
    ]


def _export(folder: RunFolder, objective: Objective[Any, Any], summary: Summary) -> None:
    for name in list_exports(objective):
        with atomic_folder(folder.path / name) as path:
            write_export(objective, name, path)
            write_run_card(path, folder, name, objective, summary)


def _describe_run(job: Job, folder: RunFolder, context: DistributedContext) -> str:
    """Return the four lines that introduce a run."""
    objective = job.objective
    config, architecture = objective.setup.config, objective.setup.architecture
    dtype = str(training_dtype(objective, context.device, job.start)).removeprefix("torch.")
    layout = describe_layout(config.parallel, context.world_size)
    each = "rows of up to" if objective.setup.corpus.has_rows else "x"
    unit = "frames" if architecture.audio else "tokens"
    return (
        f"Run    {folder}\n"
        f"Data   {describe_data(objective)}\n"
        f"Model  {describe_model(objective)}\n"
        f"Steps  of {config.train.batch_size} {each} {config.data.seq_len} {unit} with {config.optim.name}, "
        f"on {context.world_size} x {context.device.type} in {dtype}" + (f" ({layout})" if layout else "")
    )


def describe_data(objective: Objective[Any, Any]) -> str:
    """Return a line on the size of the data, and on its vocabulary or audio features."""
    corpus, architecture = objective.setup.corpus, objective.setup.architecture
    audio = input_features(architecture) if architecture.audio else None
    reads = f"{audio.width} {audio.kind} features" if audio else f"vocabulary {corpus.tokenizer.vocab_size:,}"
    reads = "as waveforms" if architecture.features == WAVE else reads
    return f"{corpus.headline()}, {reads}"


def describe_model(objective: Objective[Any, Any]) -> str:
    """Return a line on the model's family, shape and parameters."""
    architecture, counts = objective.setup.architecture, count_parameters(objective)
    experts = f"{format_count(architecture.experts, 'expert')}, " if architecture.experts else ""
    share = f", of which {counts['trained']:,} train" if counts["trained"] < counts["total"] else ""
    layers, quantize = format_count(architecture.layers, "layer"), objective.setup.config.model.quantize
    return (
        f"{architecture.family}, {layers} of hidden size {architecture.hidden}, "
        f"{experts}{counts['total']:,} parameters{share}"
    ) + (f"; frozen blocks in {quantize}" if quantize else "")
