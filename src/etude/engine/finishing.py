"""After the last step: back to the best weights, the test, and the exported models."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace

from etude.config.fields import settled
from etude.config.stored import conforming
from etude.data.table_output import write_table
from etude.engine.checkpoint import DamagedCheckpoint
from etude.engine.records import Records, under
from etude.engine.step import HeldOut
from etude.engine.training import Training
from etude.evaluation.findings import Findings
from etude.files import publishing
from etude.summary import Summary, Verdict


def finish(training: Training, records: Records) -> Summary:
    progress, world = training.progress, training.around.world
    _return_to_best(training)
    world.wait()
    with world.pulse.watching():
        test, answered = _score(training)
    if test.figures:
        records.findings(progress.step, "test", test)
    summary = replace(
        records.summary("finished", training.early_end if progress.step < training.length.steps else None),
        metrics=under("valid", progress.best_metrics) | under("test", test.figures),
        details=under("valid", progress.best_details) | under("test", test.details),
        spreads=under("valid", progress.best_spreads) | under("test", test.spreads),
    )
    summary = replace(summary, verdict=_verdict(training, summary))
    if world.leads:
        _export(training, summary)
        if answered.predictions and not training.config.data.confidential:
            write_table(training.around.folder.predictions_file, answered.predictions)
    world.wait()
    training.callbacks.call("after_finish", summary.metrics)
    return summary


def _return_to_best(training: Training) -> None:
    progress, around = training.progress, training.around
    if progress.best_step is None or progress.best_step == progress.step:
        progress.best_step = progress.step
        return
    best, intact = around.folder.checkpoints.at(progress.best_step), True
    try:
        if around.world.leads:
            best.verified()
    except DamagedCheckpoint as damage:
        around.observer.warn(f"{damage} It was the best checkpoint; the model is the last one instead.")
        intact = False
    if around.world.from_leader(intact):
        training.state.restore_weights(best)
    else:
        progress.take_as_best(training.validate())


def _score(training: Training) -> tuple[Findings, Findings]:
    """On the test data; and on that whose predictions are written, for want of it the whole validation."""
    splits, nothing = training.splits, Findings({})
    if splits.test:
        return (test := training.stepper.evaluate(training.held_out("test"))), test
    wanted = splits.valid and training.objective.predicts
    return nothing, training.stepper.evaluate(HeldOut(splits.valid)) if wanted else nothing


def _verdict(training: Training, summary: Summary) -> Verdict:
    """Every process helps to score the baseline. The leader, which has the run's files, judges for all."""
    objective, progress, around = training.objective, training.progress, training.around
    baseline = dict[str, float]()
    with around.world.pulse.watching():
        for split in ("valid", "test"):
            scored = [key.removeprefix(f"{split}/") for key in summary.metrics if key.startswith(f"{split}/")]
            baseline |= under(split, training.stepper.evaluate_baseline(training.held_out(split), scored))
    verdict = Verdict(
        metric=objective.deciding_metric,
        directions=objective.directions_of(key.rpartition("/")[2] for key in summary.metrics),
        start=_finite(under("test", progress.start_test_metrics)),
        last_phase_start=_finite(under("valid", progress.phase_start_metrics)),
        baseline=_finite({key: value for key, value in baseline.items() if key in summary.metrics}),
        baseline_name=objective.baseline_name if baseline else None,
        epochs=progress.cursor / training.splits.train.epoch_size,
        data_name=objective.training_data_name,
        sources=training.sources_at(progress.cursor),
        rounded_to=objective.rounded_to,
    )
    if around.world.leads:
        verdict = around.judge(around.folder, replace(summary, verdict=verdict))
    return conforming(Verdict, around.world.from_leader(asdict(verdict)), "the verdict")


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}


def _export(training: Training, summary: Summary) -> None:
    """Split weights are read back from their checkpoint, a tensor at a time, by the leader alone."""
    objective, around = training.objective, training.around
    if around.world.meshes is not None:
        objective = around.build_objective(objective.setup.phase)
        objective.take_weights(around.folder.checkpoints.at(settled(summary.best_step)).tensors("weights"))
    for name in objective.exports():
        with publishing(around.folder.path / name) as folder:
            objective.export(name, folder)
            around.observer.exported(name, folder, summary)
