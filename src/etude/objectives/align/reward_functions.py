"""The rewards of GRPO: the built-in ones, a user's functions, and reward models."""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from fractions import Fraction
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from etude.config import user_code
from etude.config.rewards import BUILT_IN_REWARDS, REWARD_KEY, RewardConfig
from etude.data.chat.given_prompts import prompt_to_json
from etude.data.chat.prompts import PromptRecord
from etude.data.chat.replies import ReplyDecoder
from etude.data.chat.whole import needs_template
from etude.data.io.rows import naming_place
from etude.data.labelled.dataset import RowDataset
from etude.data.text.encode import EncodedText
from etude.errors import ConfigError, DataError, first_line, suggest
from etude.inference.precision import autocast_passes
from etude.objectives.align.groups import Answer
from etude.objectives.setup import Setup
from etude.tasks.base import in_row_order
from etude.tasks.numbers import are_mostly_numbers, final_number, is_bare_number, stated_number
from etude.tasks.replicas import is_filler, map_batches
from etude.tasks.reward import Scorer, check_reward_model
from etude.tasks.text_metrics import is_exact_match
from etude.utils.logging import quote_data
from etude.utils.rng import preserve_global_random

_LARGEST = 1e30  # the metrics add up rewards in fp32


class RewardFunction(nn.Module):
    """One of a run's rewards."""

    name: str  # in metrics

    def check(self, record: PromptRecord) -> None:
        """Raise `DataError` if no answer to this row could be scored."""

    def score(self, answers: Sequence[Answer], dtype: torch.dtype) -> list[float]:
        """Return each answer's reward. Every rank calls this with the same answers."""
        raise NotImplementedError


class _Checker(RewardFunction):
    """A built-in reward: 1 if the answer after any reasoning is one of the row's right ones, and else 0."""

    def __init__(self, name: str, decoder: ReplyDecoder) -> None:
        super().__init__()
        self.name, self._decoder = name, decoder

    def check(self, record: PromptRecord) -> None:
        remedy = f"or give {REWARD_KEY} a function or a reward model"
        if not record.right_answers:
            raise DataError(
                f"the reward `{self.name}` needs a right answer, and the row has none. Fill it in, name "
                f"another column with data.label_column, {remedy}"
            )
        if self.name == "number" and None in map(stated_number, self._right_answers(record)):
            raise DataError(
                f"the reward `number` needs a right answer that is a number. Mend the row, {remedy}"
            )

    def _right_answers(self, record: PromptRecord) -> list[str]:
        return [self._decoder.split(text).answer for text in record.right_answers]

    def score(self, answers: Sequence[Answer], dtype: torch.dtype) -> list[float]:
        return [float(self._is_right(answer)) for answer in answers]

    def _is_right(self, answer: Answer) -> bool:
        given, right = self._decoder.decode(answer.ids).answer, self._right_answers(answer.prompt.record)
        if self.name == "exact":
            return any(is_exact_match(given, text) for text in right)
        return final_number(given) in map(stated_number, right)


class _UserFunction(RewardFunction):
    """A user's `f(prompt, answer, row)`. The ranks divide its calls."""

    def __init__(self, name: str, decoder: ReplyDecoder | None) -> None:
        """With the `decoder` of a chat, the function sees the markers of reasoning and of tool calls."""
        super().__init__()
        self._decoder = decoder
        self._shown, self.name = user_code.portable_name(name), name.rpartition(":")[2]
        self._function: Callable[..., object] = user_code.find_function(REWARD_KEY, name)
        try:
            inspect.signature(self._function).bind("prompt", "answer", {})
        except TypeError:
            raise ConfigError(
                f"{REWARD_KEY}: {self._shown} should take (prompt, answer, row), and return one number."
            ) from None

    def score(self, answers: Sequence[Answer], dtype: torch.dtype) -> list[float]:
        def run(batch: list[int]) -> list[float] | str:
            try:
                return [] if is_filler() else [self._call(answers[index]) for index in batch]
            except DataError as error:  # it travels as a result, so that every rank raises it
                return str(error)

        with preserve_global_random():
            results = list(map_batches(run, [range(len(answers))]))
        scores = [(batch, own) for batch, own in results if not isinstance(own, str)]
        if len(scores) < len(results):
            raise DataError(next(own for _, own in results if isinstance(own, str)))
        return in_row_order(scores)

    def _call(self, answer: Answer) -> float:
        record, text = answer.prompt.record, self._decoder.spell(answer.ids) if self._decoder else answer.text
        # Copies, so that a function that changes its arguments cannot change a later step.
        prompt, row = deepcopy((prompt_to_json(record.conversation), dict(record.fields)))
        try:
            value = self._function(prompt, text, row)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            problem = f"raised {type(error).__name__} at {place}: {quote_data(first_line(error))}"
        else:
            if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
                value = value.item()
            if isinstance(value, int | float | Fraction) and -_LARGEST < value < _LARGEST:
                return float(value)
            problem = f"returned {quote_data(repr(value)[:40])}, and not a number between -1e30 and 1e30"
        raise DataError(
            f"{record.place}: the reward {self._shown} {problem.rstrip('.')}. The answer was "
            f"{quote_data(repr(text[:80]))}. Once it is mended, the same command resumes."
        )


class _RewardModel(RewardFunction):
    """A reward model, which reads the conversation with its own tokenizer and template."""

    def __init__(self, name: str, number: int, setup: Setup, decoder: ReplyDecoder | None) -> None:
        """With the `decoder` of a chat, the model judges an answer without its reasoning."""
        super().__init__()
        opened = setup.open_frozen(f"{REWARD_KEY} {number}", False, name)
        check_reward_model(opened.network, name)
        self.name, self.network, self._decoder = "model", opened.network, decoder
        assert isinstance(setup.corpus, RowDataset)
        prompts = [
            each.conversation for split in setup.corpus.splits.values() for each in chain(*split.values())
        ]
        self._scorer = Scorer(self.network, opened.tokenizer, needs_template(opened.tokenizer, prompts))

    def check(self, record: PromptRecord) -> None:
        self._encode(record, "An answer.")

    def _encode(self, record: PromptRecord, text: str) -> EncodedText:
        return self._scorer.encode(record.conversation.then({"role": "assistant", "content": text}))

    def score(self, answers: Sequence[Answer], dtype: torch.dtype) -> list[float]:
        records, encoded = [answer.prompt.record for answer in answers], []
        for record, answer in zip(records, answers, strict=True):
            text = self._decoder.decode(answer.ids).answer if self._decoder else answer.text
            with naming_place(record.place):
                encoded.append(self._encode(record, text))
        with autocast_passes(self.network, dtype):
            scores = self._scorer.score(encoded)
        for record, score in zip(records, scores, strict=True):
            if not math.isfinite(score):
                raise DataError(f"{record.place}: the reward model gave an answer the score {score}.")
        return scores


def build_reward(entry: RewardConfig, number: int, setup: Setup, decoder: ReplyDecoder) -> RewardFunction:
    """Return the reward that an entry of `objective.reward` names. `number` counts the entries from 1."""
    name, of_chats = entry.name, decoder if setup.options.chat else None
    if name in BUILT_IN_REWARDS:
        return _Checker(name, decoder)
    if user_code.is_code(name):
        return _UserFunction(name, of_chats)
    if name.endswith(".py"):
        raise ConfigError(f"{REWARD_KEY}={name} names no function. Write it as {Path(name).name}:FUNCTION.")
    if "/" not in Path(name).as_posix():
        raise ConfigError(
            f"{REWARD_KEY}={name} is no built-in reward, file.py:function or reward model. "
            f"{suggest(name, BUILT_IN_REWARDS)}"
        )
    return _RewardModel(name, number, setup, of_chats)


def choose_rewards(records: Sequence[PromptRecord]) -> dict[str, float]:
    """Return the default rewards with their weights: `number` if most right answers state one, else `exact`.

    Where they are bare numbers, writing just that earns a little more. With `number` alone, nothing keeps a
    model from rambling after its number, or from guessing several.
    """
    answers = [*chain(*(each.right_answers for each in records))]
    if not are_mostly_numbers(answers):
        return {"exact": 1.0}
    return {"number": 0.8, "exact": 0.2} if all(map(is_bare_number, answers)) else {"number": 1.0}
