"""The answers that GRPO samples: their groups, their advantages, and the rows that it trains on."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.data.chat.prompts import PromptRecord
from etude.data.collate import ScoredInputs

_EPSILON = 1e-4  # beside a group's standard deviation
_SHOWN_CHARACTERS = 1000


@dataclass(frozen=True, eq=False)
class Prompt:
    """A row, with the tokens that the model answers."""

    record: PromptRecord
    ids: list[int]
    room: int  # the most tokens of an answer

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads if it gives the longest answer."""
        return len(self.ids) + self.room - 1

    @property
    def truncated(self) -> bool:
        """False, since a prompt that does not fit is left out."""
        return False


@dataclass(eq=False)
class Answer:
    """An answer to a prompt. Equal ones in a group are scored and trained on as one, of so many `copies`."""

    prompt: Prompt
    ids: Sequence[int]  # with the token that ended it, if any
    text: str = ""
    is_cut: bool = False  # by the limit on its length
    copies: int = 1
    scores: Sequence[float] = ()  # by each of the rewards
    reward: float = 0.0
    advantage: float = 0.0
    has_signal: bool = True  # whether its group has different rewards
    reference: Tensor | None = field(default=None, repr=False)  # each token's log-probability, on the host

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads to score it."""
        return len(self.prompt.ids) + len(self.ids) - 1


class Row(NamedTuple):
    """One example of GRPO: answers that together take no more memory than the longest one could."""

    trained: Sequence[Answer]
    counted: Sequence[Answer]  # those that it reports, which include any that need no pass


def merge_copies(prompt: Prompt, sampled: Sequence[Sequence[int]]) -> list[Answer]:
    """Return a group's different answers."""
    return [Answer(prompt, ids, copies=copies) for ids, copies in Counter(map(tuple, sampled)).items()]


def penalize_cut_answers(group: Sequence[Answer]) -> None:
    """Give each answer that was cut off the lowest reward of its group, and at most zero."""
    lowest = min(0.0, *(answer.reward for answer in group))
    for answer in group:
        answer.reward = lowest if answer.is_cut else answer.reward


def set_advantages(group: Sequence[Answer], scaled: bool) -> None:
    """Set how far each reward is above its group's mean, if `scaled` in units of its standard deviation."""
    rewards = np.repeat([answer.reward for answer in group], [answer.copies for answer in group])
    has_signal = bool(np.ptp(rewards))
    unit = rewards.std(ddof=1) + _EPSILON if scaled and has_signal else 1.0
    for answer in group:
        answer.has_signal = has_signal
        answer.advantage = float((answer.reward - rewards.mean()) / unit) if has_signal else 0.0


def pack_rows(trained: Sequence[Answer], counted: Sequence[Answer], shares: bool, ranks: int) -> list[Row]:
    """Pack the answers to train on into rows, with at least one for each of so many `ranks` if they suffice.

    The micro-batch size is chosen for answers of the greatest length, and so holds for these rows too. If the
    model `shares` prefixes, a prompt takes room in a row only once.
    """
    first = counted[0]
    # Without any signal, a step still makes one pass, so that it is like any other to the optimizer.
    trained = trained or [Answer(first.prompt, first.ids[:1], copies=0)]
    rows, used, most = list[list[Answer]](), 0, math.ceil(len(trained) / ranks)
    for answer in trained:
        is_shared = shares and rows and rows[-1][-1].prompt is answer.prompt
        used += len(answer.ids) if is_shared else answer.tokens
        if not rows or used > answer.prompt.tokens or len(rows[-1]) == most:
            rows.append([])
            used = answer.tokens
        rows[-1].append(answer)
    return [Row(row, () if index else counted) for index, row in enumerate(rows)]


def collate_answers(answers: Sequence[Answer], share_prefixes: bool) -> ScoredInputs:
    """Batch the answers, each after its prompt, with their own tokens as the targets."""
    rows: list[NDArray[Any]] = [np.array([*answer.prompt.ids, *answer.ids]) for answer in answers]
    scored = [np.arange(len(row)) >= len(each.prompt.ids) for row, each in zip(rows, answers, strict=True)]
    return ScoredInputs.causal(rows, scored, share_prefixes)


def per_token(answers: Sequence[Answer], values: Iterator[float]) -> Tensor:
    """Return [targets], in which each answer's value stands once for each of its tokens."""
    return torch.from_numpy(np.repeat(np.fromiter(values, np.float32), [len(each.ids) for each in answers]))


def describe_extremes(groups: Sequence[Sequence[Answer]]) -> list[dict[str, Any]]:
    """Return as samples the best and the worst answer of the group in which their rewards differ most."""
    group = max(groups, key=lambda own: np.ptp([answer.reward for answer in own]))
    ranked = sorted(group, key=lambda answer: answer.reward)
    prompt = group[0].prompt.record.conversation.messages[-1]["content"][-_SHOWN_CHARACTERS:]
    return [
        {
            "prompt": prompt,
            "text": answer.text[:_SHOWN_CHARACTERS],
            "note": f"{name}: reward {answer.reward:.3g}" + (", cut off" if answer.is_cut else ""),
        }
        for name, answer in (("best", ranked[-1]), ("worst", ranked[0]))
    ]
