"""One optimizer step, and one pass over held-out data."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.config.schema import ResolvedConfig
from etude.data.io.writers import to_json_line
from etude.data.sampler import Feed
from etude.distributed.context import DistributedContext
from etude.distributed.device import is_asynchronous, seed_generators
from etude.distributed.layouts import describe_layout
from etude.distributed.parallelize import ParallelModel
from etude.evaluation.options import Findings
from etude.objectives.base import Objective, Output, Tensors
from etude.training.metrics import DeviceTotals, Jackknife, Stopwatch, findings_of
from etude.training.microbatch import (
    Fitting,
    MicroBatcher,
    Pass,
    Share,
    counting_activations,
    default_micro_batch_size,
)
from etude.training.state import Carry, RunLength, TrainState
from etude.utils.logging import report_progress
from etude.utils.rng import Stream
from etude.version import __version__

_HELD_OUT = Stream(0).fork("held-out")  # the same draws at every validation, whatever the seed


Forward = Callable[[Any, Tensors], Any]  # from a batch and what its rows carry, to an `Output`


class HeldOut(NamedTuple):
    """A split to score."""

    sources: Mapping[str, Sequence[Any]]
    weights: Mapping[str, float] | None = None  # of the sources in the overall score; by default, their sizes
    max_batches: int | None = None  # of each source


class StepResult(NamedTuple):
    figures: dict[str, float]
    tokens: int


class Stepper:
    def __init__(
        self,
        objective: Objective[Any, Any],
        config: ResolvedConfig,
        world: DistributedContext,
        stopwatch: Stopwatch,
        tokens_per_example: float,
        resumes: bool,
        memory_file: Path,
    ) -> None:
        self._objective, self._world, self._stopwatch = objective.train(), world, stopwatch
        self._placed = ParallelModel(
            objective, config, world, set(objective.saved_tensors().values() if resumes else ())
        )
        self._stream = Stream(config.seed)
        self.state = TrainState(objective, config, world)
        usual = default_micro_batch_size(objective, tokens_per_example, world.device, self.state.dtype)
        self._fitting = Fitting(objective, world, usual, memory_file)
        self._dealer = MicroBatcher(objective, world, config.train.batch_size)
        self._dealt_ahead: dict[tuple[range, int], Share] = {}
        self._config = config

    @property
    def micro_batch_size(self) -> int:
        return self._fitting.size_at(self.state.progress.step)

    @property
    def environment(self) -> dict[str, Any]:
        """What the last bits of a result depend on."""
        config, world = self._config, self._world
        return {
            "etude": __version__,
            "torch": str(torch.__version__),
            "device": world.device.type,
            "threads": torch.get_num_threads(),
            "processes": world.size,
            "layout": describe_layout(config.parallel, world.size) or "whole",
            "exchange": config.parallel.exchange,
            "micro-batch": self.micro_batch_size,
            "compile": config.train.compile,
        }

    def measure(self, feed: Feed[Any]) -> None:
        """For `train.micro_batch_size=auto`, unless the run has done so before. It leaves no trace."""

        def trial(copies: int) -> tuple[int, float]:
            rows = copies * self._world.replicas
            share = MicroBatcher(self._objective, self._world, rows).deal(
                [feed[0]] * rows, range(rows), copies, _HELD_OUT
            )
            with counting_activations(self._objective.parameters()) as kept:
                self._accumulate_gradients(share, Carry(self._objective.initial_carry(), rows, self._world))
            return sum(kept.values()), share.tokens / rows

        if self._fitting.unmeasured:
            self._fitting.measure(trial, self._undo)

    def begin(self, feed: Feed[Any], before_change: Callable[[], None]) -> None:
        """The objective's work before the phase and the epoch of the next step, if it is yet to do."""
        progress = self.state.progress
        with torch.no_grad(), self._world.pulse.watching(False):
            if progress.step == progress.phase_start and not progress.epochs_begun:
                before_change()
                self._objective.before_phase()
            if (epoch := progress.cursor // feed.epoch_size) >= progress.epochs_begun:
                progress.epochs_begun = epoch + 1
                self._placed.call(self._objective.eval().before_epoch, epoch)
                self._objective.train()

    def train(
        self, feed: Feed[Any], length: RunLength, lr_factor: float, before_change: Callable[[], None]
    ) -> StepResult:
        """Learn from the next batch. All processes skip the update if it is not finite.

        Nothing writes to the weights or the optimizer until `before_change` has returned.
        """
        state, progress = self.state, self.state.progress
        positions = length.batch_positions(progress.cursor)
        with self._stopwatch.on_host("data"):
            self.begin(feed, before_change)
        gradients = partial(self._find_gradients, feed, length, positions)
        share, sums, norm = self._fitting.attempt(progress.step + 1, gradients, self._undo)
        totals, scaled_norm = sums.collect(self._world, share.counts, norm)
        scale = state.loss_scale.value
        figures = totals.figures(self._objective) | {"grad_norm": scaled_norm / scale, "loss_scale": scale}
        good = math.isfinite(figures["loss"]) and math.isfinite(scaled_norm)
        before_change()
        with self._stopwatch.on_device("optimizer"):
            if good:
                state.optimizer.step(lr_factor, progress.updates + 1, figures["grad_norm"], scale)
            state.optimizer.clear_gradients()
        state.carry.end_step(good)
        state.loss_scale.update(good)
        progress.step += 1
        progress.cursor = positions.stop
        progress.tokens += share.tokens
        progress.skipped_steps += not good
        progress.skipped_in_a_row = 0 if good else progress.skipped_in_a_row + 1
        return StepResult(figures, share.tokens)

    @torch.no_grad()
    def validate(self, data: HeldOut) -> Findings:
        """`evaluate`, after the objective has calibrated itself on this data, and with what it examines."""
        if self._objective.calibrates:
            by_source, _ = self._score_sources(data, self._objective)
            self._objective.calibrate(Jackknife.mixed(by_source, data.weights).whole.tallies)
        findings = self.evaluate(data)
        with self._world.pulse.watching(False):
            more = self._placed.call(self._objective.eval().examine)
        self._objective.train()
        # All must choose the same best model, and one draw may fall differently on another machine.
        figures, details = self._world.broadcast([dict(more.figures), dict(more.details)])
        figures, details = {**findings.figures, **figures}, {**findings.details, **details}
        return more._replace(figures=figures, details=details, spreads=findings.spreads)

    @torch.no_grad()
    def evaluate(self, data: HeldOut) -> Findings:
        """Figures over all the sources and, if there are several, for each as `source/figure`."""
        by_source, answers = self._score_sources(data, self._objective)
        return findings_of(self._objective, by_source, data.weights)._replace(predictions=answers)

    @torch.no_grad()
    def evaluate_baseline(self, data: HeldOut, scored: Collection[str]) -> dict[str, float]:
        """The figures of the objective's trivial baseline, on the batches that `evaluate` gives the model.

        `scored` are the names of the model's own figures.
        """
        objective = self._objective
        if not (data.sources and objective.has_baseline):
            return {}
        probe = objective.eval().collate([next(iter(data.sources.values()))[0]], [_HELD_OUT])
        # Called as `forward` is, since a user's loss may use weights of its own, and those may be sharded.
        baseline = partial(self._placed.call, objective.baseline_output)
        output = baseline(probe.to(self._world.device))
        objective.train()
        if output is None:
            return {}
        by_source, _ = self._score_sources(data, lambda batch, carried: baseline(batch))
        figures = findings_of(objective, by_source, data.weights).figures
        # A sum of only some of the terms would pass for a loss that the model has to beat.
        lacking = (probe.counts.keys() & scored) - output.terms.keys()
        return {
            key: value for key, value in figures.items() if not (lacking and key.rpartition("/")[2] == "loss")
        }

    def _score_sources(
        self, data: HeldOut, forward: Forward
    ) -> tuple[dict[str, Jackknife], list[Mapping[str, Any]]]:
        """Each source's totals, and the answers for all of the examples if the objective predicts."""
        self._objective.eval()
        by_source, answers = dict[str, Jackknife](), list[Mapping[str, Any]]()
        for name, examples in data.sources.items():
            score = partial(self._score, forward, examples, data.max_batches)
            by_source[name], own = self._fitting.attempt(self.state.progress.step + 0.5, score, self._undo)
            answers += self._in_order(own) if self._objective.predicts else []
        self._placed.rest()
        self._objective.train()
        return by_source, answers

    def _find_gradients(
        self, feed: Feed[Any], length: RunLength, positions: range, size: int
    ) -> tuple[Share, DeviceTotals, Tensor]:
        """And their norm."""
        step = self.state.progress.step + 1
        with self._stopwatch.on_host("data"):
            share = self._dealt_ahead.pop((positions, size), None)
            share = share or self._dealer.deal(feed, positions, size, self._stream, step)
        sums = self._accumulate_gradients(share, self.state.carry)
        norm = self.state.optimizer.gradient_norm()
        if is_asynchronous(self._world.device) and step < length.steps:
            with self._stopwatch.on_device("data"):  # so only what the device has to wait for
                self._deal_ahead(feed, length.batch_positions(positions.stop), size)
        return share, sums, norm

    def _undo(self) -> None:
        """Passes that are not to count."""
        self.state.optimizer.clear_gradients()
        self.state.carry.end_step(good=False)
        self._dealt_ahead.clear()

    def _deal_ahead(self, feed: Feed[Any], positions: range, size: int) -> None:
        """The next step's, while the device works on this one's. Not before its epoch has begun."""
        progress = self.state.progress
        if positions.start // feed.epoch_size < progress.epochs_begun:
            share = self._dealer.deal(feed, positions, size, self._stream, progress.step + 2)
            # Only the first pass has no other to hide its copy behind.
            share.passes[0] = share.passes[0]._replace(batch=share.passes[0].batch.to(self._world.device))
            self._dealt_ahead = {(positions, size): share}

    def _accumulate_gradients(self, share: Share, carry: Carry) -> DeviceTotals:
        state, sums = self.state, DeviceTotals()
        scale = state.loss_scale.value * self._placed.gradient_divisor
        for index, part in enumerate(share.passes):
            # Dropout is a function of the step and the rows, not of what was drawn before.
            noise = self._stream.fork("noise", state.progress.step + 1, part.rows.start, index)
            seed_generators(noise.key, self._world.device)
            with self._placed.gradient_sync(index == len(share.passes) - 1):
                with self._stopwatch.on_device("forward"):
                    output = self._forward(self._placed.module, part, carry, sums)
                    factors = {
                        name: part.weight * scale * self._objective.weight_of(name) / (count or 1)
                        for name, count in share.counts.items()
                    }
                    loss = torch.stack([term * factors[name] for name, term in output.terms.items()]).sum()
                self._world.pulse.tick()
                with self._stopwatch.on_device("backward"):
                    loss.backward()
        self._placed.finish_backward()
        return sums

    def _score(
        self, forward: Forward, examples: Sequence[Any], max_batches: int | None, size: int
    ) -> tuple[Jackknife, dict[int, Any]]:
        """And this process's answers, by example."""
        batch_size, totals, answers = self._dealer.batch_size, Jackknife(), dict[int, Any]()
        carry = Carry(self._objective.initial_carry(), batch_size, self._world)
        batches = self._dealer.held_out(len(examples), max_batches, _HELD_OUT.fork("order"))
        for done, positions in enumerate(batches, 1):
            share = self._dealer.deal(examples, positions, size, _HELD_OUT)
            sums = DeviceTotals()
            for part in share.passes:
                output = self._forward(forward, part, carry, sums)
                answers.update(zip((positions[row] for row in part.rows), output.answers, strict=False))
            carry.end_step(good=True)
            totals.add(replace(sums.collect(self._world, share.counts)[0], tokens=share.tokens))
            if forward is self._objective:  # a baseline runs no network, and is soon done
                report_progress("Evaluating", done, len(batches))
        return totals, answers

    def _in_order(self, answers: Mapping[int, Any]) -> list[Mapping[str, Any]]:
        """Those of all the processes."""
        lines = self._world.all_gather([(index, to_json_line(answer)) for index, answer in answers.items()])
        merged = {index: line for own in lines for index, line in own}
        return [json.loads(merged[index]) for index in sorted(merged)]

    def _forward(self, forward: Forward, part: Pass, carry: Carry, sums: DeviceTotals) -> Output:
        device, dtype = self._world.device, self.state.dtype
        self._world.pulse.tick()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = forward(part.batch.to(device), carry.read(part.rows))
        carry.propose(part.rows, output.carried)
        sums.add(output, part.weight)
        return output
