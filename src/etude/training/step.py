"""One optimizer step: load a global batch, accumulate its gradients, and apply them if they are finite."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.data.sampler import Feed
from etude.distributed.device import is_asynchronous
from etude.distributed.layouts import describe_layout
from etude.distributed.parallelize import ParallelModel
from etude.objectives.base import Objective, OnPolicy, Precision, Rollout
from etude.training.gradient_accumulation import (
    LocalBatch,
    MicroBatcher,
    accumulate_gradients,
)
from etude.training.metrics import DeviceSums, MetricAccumulator, Stopwatch
from etude.training.micro_batch_size import MicroBatchSizer, count_activations
from etude.training.rollout import call_on_replicas, roll_out
from etude.training.state import Carry, RunLength, TrainState
from etude.utils.rng import HELD_OUT_STREAM, Stream
from etude.version import __version__

ComputeMetrics = Callable[[MetricAccumulator, Objective[Any, Any]], dict[str, float]]


class StepResult(NamedTuple):
    """What a step reports. `metrics` has `loss`, `grad_norm`, `loss_scale` and the objective's own."""

    metrics: dict[str, float]
    examples: int
    tokens: int
    micro_batch_size: int
    flags: list[bool]  # for each that the step was given, whether any rank had it set
    details: Mapping[str, Any]  # of its rollout, if it had one


class TrainStep:
    """Takes optimizer steps over the examples of `feed`, and advances the state's progress.

    Nothing writes to the weights or the optimizer until `before_update` has returned, so a checkpoint can be
    read from them meanwhile. The planner, whose tensors have no values, passes its own `compute_metrics`, and
    `generates` no answers to prompts.
    """

    def __init__(
        self,
        model: ParallelModel,
        state: TrainState,
        feed: Feed[Any],
        length: RunLength,
        sizer: MicroBatchSizer,
        stopwatch: Stopwatch,
        before_update: Callable[[], None] = lambda: None,
        compute_metrics: ComputeMetrics = MetricAccumulator.compute,
        generates: bool = True,
    ) -> None:
        self._model, self._state, self._feed, self._length, self._sizer = model, state, feed, length, sizer
        self._stopwatch, self._before_update = stopwatch, before_update
        self._compute_metrics = compute_metrics
        self._rolls_out = generates and isinstance(state.objective, OnPolicy)
        self._objective, self._optimizer = state.objective, state.optimizer
        self._progress, self._context = state.progress, state.context
        self._stream = Stream(state.config.seed)
        self._prefetched: dict[tuple[range, int], LocalBatch] = {}  # by positions and micro-batch size

    def run(self, lr_factor: float, read_flags: Callable[[], Sequence[bool]] = tuple) -> StepResult:
        """Learn from the next batch. All ranks skip the update if its loss or gradients are not finite.

        Beside the gradients, the ranks exchange one tensor: the sums, the next batch's counts, and any flags.
        """
        state, progress = self._state, self._progress
        positions = self._length.batch_positions(progress.cursor)
        with self._stopwatch.on_host("data"):
            self.run_epoch_hooks()
        rollout = None
        if self._rolls_out:
            with self._stopwatch.on_host("rollout"):
                rollout = roll_out(self._model, state, self._feed, positions, self._stream)
        compute_gradients = partial(self._compute_gradients, positions, rollout)
        batch, device_sums, local_norm, ahead = self._sizer.retry_on_oom(
            progress.step + 1, compute_gradients, self.discard_partial_step
        )
        # Always as many numbers, since the order in which ranks add them up depends on that.
        amounts = ahead.amounts if ahead else [0.0] * len(batch.amounts)
        sums, scaled_norm, totals = device_sums.all_reduce(
            self._context, batch.counts, local_norm, [*amounts, *read_flags()]
        )
        size, flags = self._sizer.size_at(progress.step + 1), list(map(bool, totals[len(amounts) :]))
        if ahead:
            key = self._length.batch_positions(positions.stop), size
            self._prefetched = {key: ahead.with_amounts(totals[: len(amounts)])}
        scale = state.loss_scale.value
        metrics = self._compute_metrics(sums, self._objective)
        metrics |= {"grad_norm": scaled_norm / scale, "loss_scale": scale}
        is_finite = math.isfinite(metrics["loss"]) and math.isfinite(scaled_norm)

        self._before_update()
        with self._stopwatch.on_device("optimizer"):
            if is_finite:
                self._optimizer.step(lr_factor, progress.updates + 1, metrics["grad_norm"], scale)
            self._optimizer.clear_gradients()
        state.carry.end_step(keep=is_finite)
        state.loss_scale.update(is_finite)
        progress.step += 1
        progress.cursor = positions.stop
        progress.tokens += batch.tokens
        progress.skipped_steps += 0 if is_finite else 1
        progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
        return StepResult(
            metrics, len(positions), batch.tokens, size, flags, rollout.details if rollout else {}
        )

    def run_epoch_hooks(self) -> None:
        """Call those of `before_run`, `before_phase` and `before_epoch` that the next step still needs."""
        state, progress, objective = self._state, self._progress, self._objective
        epoch = progress.cursor // self._feed.epoch_size
        with torch.no_grad(), self._context.unwatched():
            if not (progress.step or progress.epochs_begun):
                precision = Precision(state.dtype, state.scoring_dtype)
                call_on_replicas(self._model, state, objective.before_run, precision)
            if progress.step == progress.phase_start and not progress.epochs_begun:
                self._before_update()
                objective.before_phase()
            if epoch >= progress.epochs_begun:
                progress.epochs_begun = epoch + 1
                self._model.call(objective.eval().before_epoch, epoch)
                objective.train()

    def measure_micro_batch_size(self) -> None:
        """Find what fits for `train.micro_batch_size=auto`, unless the run knows. This leaves no trace."""
        objective, context = self._objective, self._context

        def trial(copies: int) -> tuple[int, float]:
            rows = copies * context.data_parallel_size
            batcher = MicroBatcher(objective, context, rows)
            batch = batcher.split([self._feed[0]] * rows, range(rows), copies, HELD_OUT_STREAM)
            with count_activations(objective.parameters()) as saved_bytes:
                carry = Carry(objective.initial_carry(), rows, context)
                accumulate_gradients(self._model, self._state, batch, carry, self._stopwatch)
            return sum(saved_bytes.values()), batch.tokens / rows

        if self._sizer.needs_measuring:
            self._sizer.measure(trial, self.discard_partial_step)

    def discard_partial_step(self) -> None:
        """Drop gradients, uncommitted XL memory and prefetched batches, so that the step can be retried."""
        self._optimizer.clear_gradients()
        self._state.carry.end_step(keep=False)
        self._prefetched.clear()

    @property
    def environment(self) -> dict[str, Any]:
        """What the last bits of a step's result depend on. A resumed run reports any change in it."""
        config, context = self._state.config, self._context
        return {
            "etude": __version__,
            "torch": str(torch.__version__),
            "device": context.device.type,
            "precision": str(self._state.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "processes": context.world_size,
            "layout": describe_layout(config.parallel, context.world_size, stored=True) or "whole",
            "exchange": config.parallel.exchange,
            "micro-batch": self._sizer.size_at(self._progress.step),
            "compile": config.train.compile,
        }

    def _compute_gradients(
        self, positions: range, rollout: Rollout | None, size: int
    ) -> tuple[LocalBatch, DeviceSums, Tensor, LocalBatch | None]:
        """Accumulate gradients. Return the batch, its sums, the local norm, and perhaps the next batch."""
        step, context = self._progress.step + 1, self._context
        with self._stopwatch.on_host("data"):
            if rollout:
                rows = range(len(rollout.examples))
                batcher = MicroBatcher(self._objective, context, len(rows))
                batch = batcher.split(rollout.examples, rows, size, self._stream.fork(step), step)
            else:
                ready = self._prefetched.pop((positions, size), None)
                batch = ready or self._batcher(positions).split(
                    self._feed, positions, size, self._stream, step
                )
        sums = accumulate_gradients(self._model, self._state, batch, self._state.carry, self._stopwatch)
        norm, ahead = self._optimizer.gradient_norm(), None
        has_next = step < self._length.steps and not rollout  # the next rollout needs this step's update
        if has_next and (is_asynchronous(context.device) or context.world_size > 1):
            with self._stopwatch.on_device("data"):  # which counts only what the device has to wait for
                ahead = self._prefetch(self._length.batch_positions(positions.stop), size)
        return batch, sums, norm, ahead

    def _batcher(self, positions: range) -> MicroBatcher:
        return MicroBatcher(self._objective, self._context, self._length.batch_size_at(positions.start))

    def _prefetch(self, positions: range, size: int) -> LocalBatch | None:
        """Collate the next step's batch while the device works, unless its epoch has yet to begin."""
        if positions.start // self._feed.epoch_size >= self._progress.epochs_begun:
            return None
        step = self._progress.step + 2
        batch = self._batcher(positions).collate(self._feed, positions, size, self._stream, step)
        first = batch.micro_batches[0]  # the only one with no earlier pass to hide its copy behind
        batch.micro_batches[0] = first._replace(batch=first.batch.to(self._context.device))
        return batch
