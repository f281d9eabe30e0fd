"""Group relative policy optimization (Shao et al., 2024): learning from rewards for the model's own answers.

Each step samples a group of answers to each of its prompts, and makes likelier those that beat their group's
mean. There is one update for each draw, so the ratio to the sampling policy is 1, and is never clipped. The
loss is a mean over all of a step's answer tokens, as in DAPO (Yu et al., 2025).
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from etude.config.fields import Count, NonNegative, Positive
from etude.config.rewards import REWARD_KEY, Rewards
from etude.config.schema import Config
from etude.config.settings import Settings, build_options
from etude.data.chat.given_prompts import prompt_to_json
from etude.data.chat.prompts import PromptDatasetBuilder, PromptRecord
from etude.data.chat.replies import ReplyDecoder
from etude.data.collate import ScoredInputs
from etude.data.io.rows import naming_place
from etude.data.labelled.dataset import RowDataset
from etude.data.sampler import Derived, Splits
from etude.errors import ConfigError
from etude.inference.batching import generate_on_replicas
from etude.inference.live_weights import ready_to_generate
from etude.inference.sampling import TokenSampler
from etude.inference.sequences import Continuation
from etude.model.config import TransformerConfig
from etude.model.lora import without_lora
from etude.model.networks import Network
from etude.objectives.align.base import AlignObjective, token_log_probs
from etude.objectives.align.groups import (
    Answer,
    Prompt,
    Row,
    collate_answers,
    describe_extremes,
    merge_copies,
    pack_rows,
    penalize_cut_answers,
    per_token,
    set_advantages,
)
from etude.objectives.align.reward_functions import RewardFunction, build_reward, choose_rewards
from etude.objectives.base import Batch, Output, Rollout, Tensors
from etude.objectives.finetune.chat import ChatOptions, with_progress
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks.base import in_row_order, map_by_length
from etude.tasks.replicas import count_replicas
from etude.utils.logging import logger
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_PROMPTS_IN_A_STEP = 16
_GROUPS_BEFORE_WARNING = 40  # in a row, without signal
_MEANS = ("reward", "answer_tokens", "cut_off", "no_signal")


@dataclass(frozen=True)
class GroupBatch(Batch):
    """Answers to train on, and the sums of what is known of them and of those that need no pass."""

    inputs: ScoredInputs | None  # None for held-out answers, whose reward is all that counts
    advantages: Tensor  # [targets]
    copies: Tensor  # [targets]
    reference: Tensor  # [targets] of log-probabilities, if there is a KL penalty
    known_loss: Tensor  # the part of the loss that takes no pass
    sums: Tensor  # the number of answers, then each of `_MEANS` and each reward's score, summed over them
    predictions: Sequence[Mapping[str, Any]]


class Grpo(AlignObjective[PromptRecord, Any, GroupBatch]):
    """Trains a language model on the rewards that its own answers get."""

    Files = PromptDatasetBuilder
    fixed_options = (*AlignObjective.fixed_options, "group_size")
    lr_factors = 0.4, 4.0
    default_steps = 600  # in most groups all answers get the same reward, so a step teaches little
    min_epochs = 1
    best_by = "reward"
    predicts = True
    progress_metrics = ("reward", "answer_tokens", "no_signal")

    class Options(ChatOptions):
        reward: Rewards | None = None
        """What scores an answer: `exact`, `number`, `file.py:function` or a reward MODEL; or a list of them,
        each alone or as `{name: ..., weight: ...}`. Default: `number` if the right answers are numbers, with
        a fifth for `exact` if they are nothing more; and else `exact`."""
        group_size: Count = Field(8, ge=2)
        """The answers that are sampled for each prompt. train.batch_size counts answers, in whole groups."""
        max_new_tokens: Count = 512
        """The most tokens in an answer."""
        temperature: Positive = 1.0
        """The temperature of the answers that are trained on. Held-out prompts are answered greedily."""
        beta: NonNegative = 0.0
        """The weight of the KL divergence from the starting model. Without LoRA it takes a second model."""
        scale_rewards: bool = True
        """Divide a group's advantages by its rewards' standard deviation. Dr. GRPO does not."""
        reward_cut_answers: bool = False
        """Reward an answer that reaches objective.max_new_tokens as it stands, as a model that only continues
        a text needs. By default it gets the lowest reward of its group, and at most 0."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _check_config(setup)
        self.model = self.causal_network()
        entries, decoder = enumerate(self.options.reward, start=1), ReplyDecoder(self.tokenizer, self.encoder)
        self._rewards: list[RewardFunction] = [
            build_reward(entry, number, setup, decoder) for number, entry in entries
        ]
        self.rewards, self.frozen = nn.ModuleList(self._rewards), ("rewards",)
        self.reference = _open_reference(self.model, setup) if self.options.beta else None
        self.frozen += ("reference",) if self.reference else ()
        self._score_names = _name_scores(self._rewards)
        higher = [Metric(name, "higher") for name in ("reward", *self._score_names)]
        self.declared_metrics = (*higher, *(Metric(name, "neither") for name in (*_MEANS[1:], "kl")))
        self._groups_without_signal = 0
        logger.info(f"Rewarding answers by {self._describe_rewards()}")

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[PromptRecord]
    ) -> tuple[Settings, float]:
        """Count the batch in answers, and the epochs in prompts. Choose a reward that suits the rows."""
        size = build_options(cls.Options, config).group_size
        batch_size = config.train.batch_size or size * min(_PROMPTS_IN_A_STEP, len(data.train))
        prompts = config.train.model_copy(update={"batch_size": max(1, batch_size // size)})
        settings, epochs = super().length_defaults(
            config.model_copy(update={"train": prompts}), architecture, data
        )
        reward = [{"name": name, "weight": weight} for name, weight in choose_rewards(data.train).items()]
        return settings | {"train.batch_size": batch_size, REWARD_KEY: reward}, epochs

    @classmethod
    def room_to_answer(cls, config: Config) -> int:
        return int(build_options(cls.Options, config).max_new_tokens)

    def examples(self, records: Sequence[PromptRecord], training: bool) -> list[Prompt]:
        """Encode each prompt that leaves room for an answer, and check that the rewards can score it."""
        prompts, too_long, limit = [], list[str](), self.setup.seq_len
        for record in with_progress(records):
            with naming_place(record.place):
                ids = self.encoder.prompt(record.conversation)
                for reward in self._rewards:
                    reward.check(record)
            if len(ids) < limit:
                prompts.append(Prompt(record, ids, min(self.options.max_new_tokens, limit - len(ids))))
            else:
                too_long.append(record.place)
        if too_long:
            logger.warning(
                f"left out {len(too_long):,} row(s) whose prompt fills data.seq_len={limit}, "
                f"such as {too_long[0]}"
            )
        return prompts

    def splits(self) -> Splits[Any]:
        return self._grouped_splits

    @cached_property
    def _grouped_splits(self) -> Splits[Any]:
        """Give each prompt a position in the feed for each answer of its group."""
        splits, size = super().splits(), self.options.group_size
        feed = Derived(splits.train.epoch_size * size, lambda at: splits.train[at // size], rows=size)
        feed.source_epochs = splits.train.source_epochs
        return replace(splits, train=feed)

    def roll_out(
        self, prompts: Sequence[Prompt], streams: Sequence[Stream], dtype: torch.dtype, training: bool
    ) -> Rollout:
        """Sample and score a group for each prompt of a step, or one greedy answer for each held-out one."""
        groups = self._sample(prompts, streams, dtype, self.options.temperature if training else 0.0)
        answers = list(chain(*groups))
        self._score(answers, dtype)
        for group in groups:
            if not self.options.reward_cut_answers:
                penalize_cut_answers(group)
            set_advantages(group, self.options.scale_rewards)
        if not training:
            return Rollout([Row((), group) for group in groups])
        self._warn_without_signal(groups)
        trained = [answer for answer in answers if answer.advantage or self.options.beta]
        if self.options.beta:
            self._run_reference(trained, dtype)
        rows = pack_rows(trained, answers, self.shares_prefixes, count_replicas())
        return Rollout(rows, {"samples": describe_extremes(groups)})

    def _sample(
        self, prompts: Sequence[Prompt], streams: Sequence[Stream], dtype: torch.dtype, temperature: float
    ) -> list[list[Answer]]:
        stop_ids, size = self.encoder.stop_ids, self.options.group_size if temperature else 1

        def start(prompt: Prompt, stream: Stream) -> Continuation:
            ids, random = list(prompt.ids), stream.generator()
            return Continuation(ids, len(ids), random, self.tokenizer, stop_ids, (), prompt.room)

        runs = groupby(enumerate(prompts), key=lambda each: (each[0] // size, each[1]))
        members = [(prompt, [at for at, _ in run]) for (_, prompt), run in runs]
        rows = [[start(prompt, streams[at]) for at in positions] for prompt, positions in members]
        with ready_to_generate(self.model, dtype):
            task = None if temperature else "Answering"
            sampled = generate_on_replicas(self.model, rows, TokenSampler(temperature), task)
        groups = [merge_copies(prompt, own) for (prompt, _), own in zip(members, sampled, strict=True)]
        for group, (row, *_) in zip(groups, rows, strict=True):
            for answer in group:
                answer.text = replace(row, tokens=[*answer.prompt.ids, *answer.ids]).text
                answer.is_cut = answer.ids[-1] not in stop_ids
        return groups

    def _score(self, answers: Sequence[Answer], dtype: torch.dtype) -> None:
        weights = [entry.weight for entry in self.options.reward]
        by_answer = zip(*(reward.score(answers, dtype) for reward in self._rewards), strict=True)
        for answer, scores in zip(answers, by_answer, strict=True):
            answer.scores = scores
            answer.reward = sum(weight * score for weight, score in zip(weights, scores, strict=True))

    def _run_reference(self, answers: Sequence[Answer], dtype: torch.dtype) -> None:
        network, device = self.reference or self.model, self.model.device

        def run(batch: list[int]) -> list[Tensor]:
            own = [answers[index] for index in sorted(batch)]  # in groups, whose prompts can be shared
            inputs = collate_answers(own, network.capabilities.shared_prefixes).to(device)
            each = token_log_probs(network, inputs, self.options.temperature).cpu()
            found = dict(zip(sorted(batch), each.split([len(answer.ids) for answer in own]), strict=True))
            return [found[index] for index in batch]

        with (
            nullcontext() if self.reference else without_lora(self.model),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            found = in_row_order(
                map_by_length(run, [each.tokens for each in answers], device, progress=False)
            )
        for answer, log_probs in zip(answers, found, strict=True):
            answer.reference = log_probs

    def _warn_without_signal(self, groups: Sequence[Sequence[Answer]]) -> None:
        """Say that nothing is being learned, once for each long run of groups whose rewards are all equal."""
        before, answers = self._groups_without_signal, list(chain(*groups))
        self._groups_without_signal = 0 if any(each.has_signal for each in answers) else before + len(groups)
        if not before < _GROUPS_BEFORE_WARNING <= self._groups_without_signal:
            return
        if (
            sum(answer.is_cut for answer in answers) > len(answers) / 2
            and not self.options.reward_cut_answers
        ):
            remedy = "Most are cut off: raise objective.max_new_tokens, or set objective.reward_cut_answers"
        elif len(answers) == len(groups):
            remedy = "Each group's answers are all the same: raise objective.temperature, or lower optim.lr"
        else:
            remedy = (
                "Check the reward. If no answer is right, start from a short instruct run, or easier rows"
            )
        logger.warning(
            f"Nothing is being learned: in each of the last {self._groups_without_signal} groups, all "
            f"answers got the same reward. {remedy}"
        )

    def collate(self, examples: Sequence[Row | Prompt], streams: Sequence[Stream]) -> GroupBatch:
        rows = [self._longest_row(each) if isinstance(each, Prompt) else each for each in examples]
        trained, counted = (list(chain(*answers)) for answers in zip(*rows, strict=True))
        sums = torch.zeros(1 + len(_MEANS) + len(self._rewards))
        for each in counted:
            own = 1, each.reward, len(each.ids), each.is_cut, not each.has_signal, *each.scores
            sums += each.copies * torch.tensor(own)
        references = [
            torch.zeros(len(each.ids)) if each.reference is None else each.reference for each in trained
        ]
        gain = math.fsum(each.copies * each.advantage * len(each.ids) for each in counted)
        return GroupBatch(
            {"loss": sum(each.copies * (len(each.ids) if trained else 1) for each in counted)},
            sum(each.copies * each.tokens for each in counted),
            collate_answers(trained, self.shares_prefixes) if trained else None,
            per_token(trained, (each.advantage for each in trained)),
            per_token(trained, (each.copies for each in trained)),
            torch.cat([torch.empty(0), *references]),
            torch.tensor(-gain) if trained else -sums[1],
            sums,
            [] if trained else list(map(_to_prediction, counted)),
        )

    def _longest_row(self, prompt: Prompt) -> Row:
        """Return a row that stands for a prompt when memory is measured or planned."""
        answer = Answer(prompt, [self.tokenizer.end_id] * prompt.room, scores=[0.0] * len(self._rewards))
        return Row([answer], [answer])

    def forward(self, batch: GroupBatch, carried: Tensors) -> Output:
        """Return the policy's loss. Held-out answers have no group, so theirs is their reward, negated."""
        if batch.inputs is None:
            return Output({"loss": batch.known_loss}, {"sums": batch.sums}, answers=batch.predictions)
        log_probs = token_log_probs(self.model, batch.inputs, self.options.temperature)
        # Each ratio is 1. So the advantages give only a gradient here, and their sum was taken on the host,
        # where it cancels exactly, and covers all of the step's answers at once.
        changes = (log_probs - log_probs.detach()).expm1()
        losses, kl = -changes * batch.advantages, torch.zeros_like(log_probs)
        if self.options.beta:
            gaps = batch.reference - log_probs
            kl = gaps.expm1() - gaps
            losses = losses + self.options.beta * (1 + changes) * kl  # the ratio makes its gradient unbiased
        loss = batch.known_loss + (losses * batch.copies).sum()
        return Output({"loss": loss}, {"sums": batch.sums, "kl": (kl * batch.copies).sum()})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        answers, *sums = tallies["sums"].tolist()
        found = {
            name: total / answers for name, total in zip((*_MEANS, *self._score_names), sums, strict=False)
        }
        if "kl" not in tallies:  # a held-out answer has no group
            del found["no_signal"]
        elif self.options.beta:
            found["kl"] = float(tallies["kl"]) / answers / found["answer_tokens"]
        return found

    def illustrate(self, example: Prompt, stream: Stream) -> Illustration:
        prompt, options = Piece(decoded(self.tokenizer, torch.tensor(example.ids))), self.options
        answers = f"{options.group_size} answers of up to {example.room:,} tokens"
        caption = (
            f"The model samples its own answers, and is rewarded by {self._describe_rewards()}. "
            "This plan takes each for its longest, so most runs need far less time."
        )
        return Illustration([prompt, Piece("", answers)], caption)

    def _describe_rewards(self) -> str:
        return " and ".join(f"`{reward.name}`" for reward in self._rewards)


def _check_config(setup: Setup) -> None:
    train, size = setup.config.train, setup.options.group_size
    if any(phase.config.train.batch_size % size for phase in setup.phases):
        raise ConfigError(
            f"train.batch_size={train.batch_size} counts answers, so it should be a multiple of "
            f"objective.group_size={size}."
        )
    if train.ramp.is_on:
        raise ConfigError(
            "train.ramp would cut groups apart. Give each of several phases a train.batch_size."
        )
    if train.rollback.ratio:
        raise ConfigError("train.rollback watches the loss, which in grpo stays near 0 whatever happens.")


def _open_reference(model: Network, setup: Setup) -> Network | None:
    """Return the starting model, or None if that is the model itself without its LoRA adapter."""
    if model.lora and not (model.lora.trains_tables or setup.adapter):
        return None
    if not setup.config.model.pretrained:
        raise ConfigError("objective.beta holds the model near model.pretrained, which is not set.")
    reference = setup.open_frozen("model.pretrained", False).network
    before, after = reference.architecture, setup.architecture
    if (before.vocab_size, before.layers) != (after.vocab_size, after.layers):
        raise ConfigError(
            "objective.beta holds the model near its start, so it cannot add tokens or cut layers."
        )
    return reference


def _name_scores(rewards: Sequence[RewardFunction]) -> list[str]:
    """Return a metric's name for each of several rewards. One alone is the metric `reward`."""
    seen, names = Counter[str](), []
    for reward in rewards if len(rewards) > 1 else ():
        seen[reward.name] += 1
        names.append(f"reward_{reward.name}" + (f"_{seen[reward.name]}" if seen[reward.name] > 1 else ""))
    return names


def _to_prediction(answer: Answer) -> dict[str, Any]:
    prompt = prompt_to_json(answer.prompt.record.conversation)
    return {"prompt": prompt, "prediction": answer.text, "reward": answer.reward, "cut_off": answer.is_cut}
