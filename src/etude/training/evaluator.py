"""Evaluation during a run: validation, the test and the baseline, and how much each source counts in them."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import torch

from etude.data.chat.given_prompts import Prompts, prompt_to_json
from etude.data.chat.prompt_format import PromptFormat
from etude.data.io.downloads import to_local_path
from etude.data.io.writers import to_json_line
from etude.data.sampler import Splits
from etude.distributed.parallelize import ParallelModel
from etude.errors import ConfigError
from etude.evaluation.likelihood import Request, log_likelihoods
from etude.evaluation.perplexity import to_perplexity
from etude.evaluation.result import EvalResult
from etude.inference.generate import Sampling, generate, start_sequences
from etude.inference.model import Model
from etude.objectives.base import (
    Calibrated,
    Contrastive,
    HasBaseline,
    HeldOutScores,
    Objective,
    OnPolicy,
    Tensors,
)
from etude.training.gradient_accumulation import Forward, MicroBatcher, forward_micro_batch
from etude.training.gradient_cache import compare_globally
from etude.training.metrics import (
    DeviceSums,
    Jackknife,
    combine_sources,
    has_baseline,
    prefix_keys,
    score_answers,
)
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.own_metrics import OwnMetrics
from etude.training.rollout import roll_out, score_held_out
from etude.training.state import Carry, TrainState
from etude.utils.logging import report_progress, silenced
from etude.utils.rng import HELD_OUT_STREAM

Split = Literal["valid", "test"]
Predictions = list[Mapping[str, Any]]


class Evaluator:
    """Scores the model on held-out data. Every rank must make each call, and all get the same result.

    `discard` frees what the training step holds, when memory has run out.
    """

    def __init__(
        self,
        model: ParallelModel,
        state: TrainState,
        splits: Splits[Any],
        sizer: MicroBatchSizer,
        discard: Callable[[], None],
    ) -> None:
        self._model, self._state, self._splits = model, state, splits
        self._sizer, self._discard = sizer, discard
        self._objective, self._config = state.objective, state.config
        self._progress, self._context = state.progress, state.context
        self._own_metrics = OwnMetrics(model, state)
        self._sampler = PromptSampler(state.objective) if state.config.eval.samples.prompts else None

    @torch.no_grad()
    def validate(self) -> EvalResult:
        """Let the objective calibrate itself on the validation data, score that, and add what it examines."""
        objective = self._objective
        if isinstance(objective, Calibrated) and objective.calibrates:
            by_source, _ = self._score_split("valid", objective)
            objective.calibrate(Jackknife.mix(by_source, self._source_weights("valid")).total.tallies)
        scored = self.evaluate("valid")
        with self._context.unwatched():
            examined = self._model.call(objective.eval().examine)
            sampled = self._model.call(self._sampler) if self._sampler else EvalResult({})
        objective.train()
        # All ranks must choose the same best model, and one draw may fall differently on another machine.
        metrics = {**scored.metrics, **self._context.broadcast({**sampled.metrics, **examined.metrics})}
        details = {**scored.details, **self._context.broadcast({**sampled.details, **examined.details})}
        return EvalResult(metrics, details, examined.predictions, examined.pictures, scored.spreads)

    def evaluate(self, split: Split) -> EvalResult:
        """Return a split's metrics and predictions. Several sources each get theirs, as `source/metric`."""
        by_source, predictions = self._score_split(split, self._objective)
        scores = combine_sources(self._objective, by_source, self._source_weights(split))
        scores = scores.with_metrics(score_answers(self._objective, predictions))
        scores = scores.with_metrics(self._own_metrics.score(predictions, scores.metrics))
        return scores._replace(predictions=predictions)

    def predict_validation(self) -> Predictions:
        """Return the predictions for all of the validation data, if the objective makes any."""
        if not (self._splits.valid and self._objective.predicts):
            return []
        return self._score_split("valid", self._objective, in_full=True)[1]

    @torch.no_grad()
    def evaluate_baseline(self, model_keys: Collection[str]) -> dict[str, float]:
        """Return the `valid/` and `test/` metrics of the objective's baseline, on the model's batches.

        `model_keys` are the keys of the model's own metrics.
        """
        objective, metrics = self._objective, dict[str, float]()
        for split in ("valid", "test"):
            sources = getattr(self._splits, split)
            if not (sources and has_baseline(objective)):
                continue
            probe = objective.eval().collate([next(iter(sources.values()))[0]], [HELD_OUT_STREAM])
            output = self._forward_baseline(probe.to(self._context.device))
            objective.train()
            if output is None:
                continue
            by_source, _ = self._score_split(split, self._forward_baseline)
            found = combine_sources(objective, by_source, self._source_weights(split)).metrics
            # A sum of only some of the terms would pass for a loss that the model has to beat.
            if any(f"{split}/{term}" in model_keys for term in probe.counts.keys() - output.terms.keys()):
                found = {key: value for key, value in found.items() if key.rpartition("/")[2] != "loss"}
            metrics |= prefix_keys(split, found)
        return metrics

    def _forward_baseline(self, batch: Any, carried: Any = None) -> Any:
        # Called as `forward` is, since a user's loss may use weights of its own, and those may be sharded.
        assert isinstance(self._objective, HasBaseline)
        return self._model.call(self._objective.baseline_output, batch)

    @torch.no_grad()
    def _score_split(
        self, split: Split, forward: Forward, in_full: bool = False
    ) -> tuple[dict[str, Jackknife], Predictions]:
        """Return each source's sums, and the predictions. Only validation stops at `eval.max_batches`."""
        most = self._objective.setup.validation_rows if split == "valid" and not in_full else None
        by_source, predictions = dict[str, Jackknife](), Predictions()
        self._objective.eval()
        for name, examples in getattr(self._splits, split).items():
            if isinstance(self._objective, OnPolicy):
                positions = range(len(examples))[:most]
                examples = roll_out(self._model, self._state, examples, positions, HELD_OUT_STREAM).examples
            scores = HeldOutScores()
            if forward is self._objective:
                scores = score_held_out(self._model, self._state, examples, most)
            score = partial(self._score_source, forward, examples, most, scores.tallies)
            by_source[name], local = self._sizer.retry_on_oom(self._progress.step + 0.5, score, self._discard)
            if scores.answers:
                predictions += scores.answers
            elif self._objective.predicts:
                gathered = self._context.all_gather([(at, to_json_line(row)) for at, row in local.items()])
                lines = {position: line for part in gathered for position, line in part}
                predictions += [json.loads(lines[position]) for position in sorted(lines)]
        self._model.reshard()
        self._objective.train()
        return by_source, predictions

    def _score_source(
        self,
        forward: Forward,
        examples: Sequence[Any],
        most: int | None,
        tallies: Tensors,
        micro_batch_size: int,
    ) -> tuple[Jackknife, dict[int, Any]]:
        """Return one source's sums, with its examples' `tallies`, and this rank's predictions by position."""
        objective, context, batch_size = self._objective, self._context, self._config.train.batch_size
        order: Sequence[int] = range(len(examples))[:most]
        # Spreads are found between batches, and would be far too wide for rows that are sorted by label.
        if objective.independent_rows:
            shuffle = HELD_OUT_STREAM.fork("order")
            order = [shuffle.permute(index, len(order)) for index in order]
        starts = range(0, len(order), batch_size)
        batcher = MicroBatcher(objective, context, batch_size)
        carry = Carry(objective.initial_carry(), batch_size, context)
        jackknife, predictions = Jackknife(), dict[int, Any]()
        for done, start in enumerate(starts, 1):
            positions, sums = order[start : start + batch_size], DeviceSums()
            batch = batcher.split(examples, positions, micro_batch_size, HELD_OUT_STREAM)
            features, dtype = dict[int, Tensors](), self._state.scoring_dtype
            for micro in batch.micro_batches:
                output = forward_micro_batch(forward, self._state, micro, carry, sums, dtype)
                predictions.update(zip((positions[row] for row in micro.rows), output.answers, strict=False))
                features |= {micro.rows.start: output.features} if micro.rows else {}
            if isinstance(objective, Contrastive):
                compare_globally(objective, context, features, sums)
            carry.end_step(keep=True)
            total = replace(sums.all_reduce(context, batch.counts)[0], tokens=batch.tokens)
            total.tallies |= {
                name: each[list(positions)].double().sum(dim=0) for name, each in tallies.items()
            }
            jackknife.add(total)
            if forward is objective:  # a baseline runs no network, and is soon done
                report_progress("Evaluating", done, len(starts))
        return jackknife, predictions

    def _source_weights(self, split: Split) -> Mapping[str, float] | None:
        """Return the share of the tokens that each of a split's sources stands for, or None to pool them.

        A score has to measure what training optimises, and the amounts that are held out do not follow the
        mixture: a small source gives a larger part of itself. So sources count by their own weights if they
        were given some, and else as they do in training.
        """
        sources, given = getattr(self._splits, split), getattr(self._config.data, split)
        data, in_training = self._objective.setup.corpus, self._objective.setup.weights
        if not self._progress.weighs_sources or len(sources) < 2:
            return None
        if isinstance(given, list) and len(given) == len(sources) and given[0].weight is not None:
            return {name: source.weight for name, source in zip(sources, given, strict=True)}
        sizes = data.train_sizes()
        if not sources.keys() <= sizes.keys():
            return None
        if in_training:  # this phase's, or the best model would be one from before it had learned its mixture
            weights = dict(zip(sizes, in_training, strict=True))
            return weights if any(weights[name] for name in sources) else None
        # Rows are held out in proportion already, and files that were named count by their own size.
        return None if data.has_rows or isinstance(given, list) else sizes


class PromptSampler:
    """Continues `eval.samples.prompts`. The draws are fixed, so samples change only as the model does."""

    def __init__(self, objective: Objective[Any, Any]) -> None:
        setup, network = objective.setup, objective.networks()["model"]
        config, tokenizer = setup.config, setup.corpus.tokenizer
        if network.kind != "causal":
            raise ConfigError(f"eval.samples.prompts is for a causal model, but this one is {network.kind}.")
        if config.data.valid == 0:
            raise ConfigError(
                "eval.samples.prompts is sampled at each validation, and data.valid=0 has none."
            )
        self._confidential = config.data.confidential
        options = config.eval.samples.model_dump()
        path = to_local_path(options.pop("prompts"), "eval.samples.prompts")
        given = Prompts.read(path, config.data.encoding)
        formatted = zip(given.ids(), given.formatted(PromptFormat.of(tokenizer)), strict=True)
        self._prompts = [(id_, prompt or "") for id_, prompt in formatted]
        # None applies the chat template, except to a prompt that it has already written.
        options["chat"] = None if getattr(objective, "chats", False) else False
        self._sampling = Sampling(samples=options.pop("count"), seed=config.seed, **options)
        self._model, self._seq_len = Model(network, tokenizer, "the model"), config.data.seq_len

    def check(self) -> None:
        """Raise an error for a prompt that cannot be continued, and warn of long ones."""
        prompts = [prompt for _, prompt in self._prompts]
        start_sequences(self._model.network, self._model.tokenizer, prompts, self._sampling)

    def __call__(self) -> EvalResult:
        """Return the samples, each with the perplexity of its prompt and continuation under the model."""
        network, tokenizer = self._model.language_model, self._model.tokenizer
        with silenced():  # `check` has warned of long prompts
            rows = list(generate(network, tokenizer, [prompt for _, prompt in self._prompts], self._sampling))
            sequences = [tuple(row.tokens[: self._seq_len]) for row in rows]
            requests = [[Request(tokens, len(tokens) - 1)] for tokens in sequences]
            scores = log_likelihoods(self._model, requests)
        losses = [-score.log_likelihood / len(score.hits) for (score,) in scores]
        prompts = [(*prompt, index) for prompt in self._prompts for index in range(self._sampling.samples)]
        samples = [
            {
                "id": id_,
                "sample": index,
                "prompt": prompt_to_json(prompt),
                "text": row.text,
                "perplexity": to_perplexity(loss),
            }
            for (id_, prompt, index), row, loss in zip(prompts, rows, losses, strict=True)
        ]
        details = {} if self._confidential else {"samples": samples}
        return EvalResult({"sample_perplexity": to_perplexity(fmean(losses))}, details)
