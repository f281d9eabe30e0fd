"""A run in a few lines, before it starts."""

from typing import Any

from etude.data.row_files import Records
from etude.engine.run_folder import RunFolder
from etude.objectives.base import Objective
from etude.parallel.device import compute_dtype
from etude.parallel.layouts import describe_layout
from etude.parallel.world import World


def introduction(objective: Objective[Any, Any], folder: RunFolder, world: World) -> str:
    config, architecture = objective.setup.config, objective.setup.architecture
    dtype = str(compute_dtype(config.train.precision, world.device)).removeprefix("torch.")
    layout = describe_layout(config.parallel, world.size)
    each = "rows of up to" if isinstance(objective.setup.corpus, Records) else "x"
    unit = "frames" if architecture.audio else "tokens"
    return (
        f"Run    {folder}\n"
        f"Data   {describe_data(objective)}\n"
        f"Model  {describe_model(objective)}\n"
        f"Steps  of {config.train.batch_size} {each} {config.data.seq_len} {unit} with {config.optim.name}, "
        f"on {world.size} x {world.device.type} in {dtype}" + (f" ({layout})" if layout else "")
    )


def describe_data(objective: Objective[Any, Any]) -> str:
    corpus, audio = objective.setup.corpus, objective.setup.architecture.audio
    reads = f"{audio.width} {audio.kind} features" if audio else f"vocabulary {corpus.tokenizer.vocab_size:,}"
    return f"{corpus.headline()}, {reads}"


def describe_model(objective: Objective[Any, Any]) -> str:
    architecture, counts = objective.setup.architecture, objective.parameter_counts()
    experts = f"{architecture.experts} experts, " if architecture.experts else ""
    share = f", of which {counts['trained']:,} train" if counts["trained"] < counts["total"] else ""
    return (
        f"{architecture.family}, {architecture.layers} layers of width {architecture.hidden}, "
        f"{experts}{counts['total']:,} parameters{share}"
    )
