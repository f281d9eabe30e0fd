"""The passes that an objective makes outside its `forward`, on all ranks together and without gradients."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from etude.data.sampler import Feed
from etude.distributed.data_parallel import data_parallel, rank_zero_fails_first
from etude.distributed.parallelize import ParallelModel
from etude.objectives.base import HeldOutScores, Objective, OnPolicy, Rollout
from etude.training.state import TrainState
from etude.utils.rng import Stream

Result = TypeVar("Result")


@torch.no_grad()
def call_on_replicas(
    model: ParallelModel, state: TrainState, method: Callable[..., Result], *arguments: Any
) -> Result:
    """Call a method of the objective, without dropout, so that `map_batches` divides its work among ranks."""
    objective, context, was_training = state.objective, state.context, state.objective.training
    objective.eval()
    with (
        context.unwatched(),  # a user's reward function may take any time
        rank_zero_fails_first(context),
        data_parallel(context, share_weights=context.shards_weights),
        model.staying_gathered(),
    ):
        result: Result = model.call(method, *arguments)
    objective.train(was_training)
    return result


def roll_out(
    model: ParallelModel,
    state: TrainState,
    examples: Feed[Any] | Sequence[Any],
    positions: Sequence[int],
    stream: Stream,
) -> Rollout:
    """Return the examples that an `OnPolicy` objective makes for the prompts at `positions`."""
    objective = state.objective
    assert isinstance(objective, OnPolicy)
    prompts, streams = [examples[at] for at in positions], [stream.fork("example", at) for at in positions]
    dtype = state.dtype if objective.training else state.scoring_dtype
    return call_on_replicas(model, state, objective.roll_out, prompts, streams, dtype, objective.training)


def score_held_out(
    model: ParallelModel, state: TrainState, examples: Sequence[Any], most: int | None
) -> HeldOutScores:
    """Return what the objective's own passes find of the first `most` examples of a held-out source."""
    objective, dtype = state.objective, state.scoring_dtype
    if type(objective).score_held_out is Objective.score_held_out:
        return HeldOutScores()
    chosen = [examples[at] for at in range(len(examples))[:most]]
    with torch.autocast(state.context.device.type, dtype, enabled=dtype != torch.float32):
        return call_on_replicas(model, state, objective.score_held_out, chosen)
