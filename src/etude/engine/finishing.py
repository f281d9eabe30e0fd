"""After the last step: back to the best weights, the test, and the exported models."""

from dataclasses import replace

from etude.config.fields import settled
from etude.data.table_output import write_table
from etude.engine.checkpoint import DamagedCheckpoint
from etude.engine.records import Records, under
from etude.engine.training import Training
from etude.evaluation.findings import Findings
from etude.files import publishing
from etude.summary import Summary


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
        return (test := training.stepper.evaluate(splits.test)), test
    wanted = splits.valid and training.objective.predicts
    return nothing, training.stepper.evaluate(splits.valid) if wanted else nothing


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
