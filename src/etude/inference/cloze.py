"""What a language model puts in the blank of a pattern."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.data.cloze import ClozeRow, ClozeTask
from etude.data.patterns import Blank
from etude.data.questions import Question
from etude.data.tokenizer import Tokenizer
from etude.inference.batches import by_length
from etude.inference.label import Answer, choice_answer, class_answer
from etude.model.candidates import Candidates
from etude.model.networks import Network, TokenPredictor
from etude.model.task import CLASSIFICATION, Task
from etude.observer import Observer


@torch.inference_mode()
def blank_scores(
    network: TokenPredictor,
    tokenizer: Tokenizer,
    blanks: Sequence[Blank],
    observer: Observer,
    length_penalty: float,
    ends_at_blank: bool = True,
) -> list[Tensor]:
    """[candidates] for each."""
    scores = dict[int, Tensor]()
    for batch in by_length([tokens_in(blank, ends_at_blank) for blank in blanks], network.device, observer):
        inputs = Candidates.of([blanks[index] for index in batch], network, tokenizer, ends_at_blank)
        own = inputs.to(network.device).scores(network, length_penalty).cpu().double()
        scores.update(zip(batch, own, strict=True))
    return [scores[index][: len(blank.candidates)] for index, blank in enumerate(blanks)]


def tokens_in(blank: Blank, ends_at_blank: bool) -> int:
    """About how many a model reads to score it."""
    rows = len(set(map(len, blank.candidates))) if ends_at_blank else len(blank.candidates)
    return blank.length * rows + sum(len(ids) - 1 for ids in blank.candidates)


def cloze_scores(
    network: Network, tokenizer: Tokenizer, task: ClozeTask, questions: Sequence[ClozeRow], observer: Observer
) -> list[Tensor]:
    """Of a model that was fine-tuned with a pattern."""
    head = network.cloze
    assert isinstance(network, TokenPredictor) and head is not None
    blanks = [task.blank(question, tokenizer, head.seq_len) for question in questions]
    warning = f"{{count:,}} of {{total:,}} rows were truncated to {head.seq_len:,} tokens"
    observer.counted(warning, sum(blank.truncated for blank in blanks), len(blanks))
    return blank_scores(network, tokenizer, blanks, observer, head.length_penalty, task.pattern.ends_at_blank)


def cloze_answer(scores: Tensor, question: ClozeRow, task: ClozeTask) -> Answer:
    if task.labels:
        return class_answer(scores, Task(CLASSIFICATION, tuple(task.labels)))
    return choice_answer(
        scores[: len(question.candidates)], Question("", question.candidates, None, question.answers_from)
    )
