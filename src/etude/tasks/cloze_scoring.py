"""Scoring the candidates for a pattern's blank, with a masked, an infilling or a causal language model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.data.io.columns import find_text_columns
from etude.data.io.rows import Row, normalize_name
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.model.config import CLASSIFICATION, TaskConfig
from etude.model.layout import Layout, Movable
from etude.model.networks import Network, TokenPredictor
from etude.tasks.base import NO_TEXT, Answer, TableSample, check_column_count
from etude.tasks.batching import Pipeline, batch_by_length, check_each_row, warn_of_count
from etude.tasks.choice import NO_CHOICE, Question, QuestionColumns, choice_answer, find_question_columns
from etude.tasks.classification import class_answer
from etude.tasks.cloze import Blank, ClozeRow, ClozeTask, rename_fields


@dataclass
class _Row:
    """A trunk, and branches that see it but not each other."""

    tokens: list[int]
    blank: int = 0  # where an infilling model's mask is
    branches: list[list[int]] = field(default_factory=list)
    reads: dict[int, list[int]] = field(default_factory=dict)  # where each candidate's tokens are predicted

    def grow(self, index: int, candidate: list[int]) -> None:
        if (inputs := candidate[:-1]) not in self.branches:
            self.branches.append(inputs)
        first = len(self.tokens) + sum(map(len, self.branches[: self.branches.index(inputs)]))
        self.reads[index] = [len(self.tokens) - 1, *range(first, first + len(inputs))]

    @property
    def length(self) -> int:
        return len(self.tokens) + sum(map(len, self.branches))


@dataclass(frozen=True)
class Candidates(Movable):
    layout: Layout
    tokens: Tensor  # [tokens]; a prompt's is negative
    read: Tensor  # [read], into the tokens
    picks: Tensor  # [3, scored]: for each token of a candidate, its place in `read`, its id, and its owner
    lengths: Tensor  # [questions, candidates], 0 where a question has fewer
    common: Tensor  # [read]: whether all of a question's candidates have a token there
    even: Tensor  # [read]: whether that question's are of one length

    @classmethod
    def of(
        cls, blanks: Sequence[Blank], network: TokenPredictor, tokenizer: Tokenizer, ends_at_blank: bool
    ) -> "Candidates":
        """Unless the pattern `ends_at_blank`, a causal model scores what follows with each candidate."""
        if network.architecture.causal and not ends_at_blank:
            blanks = [b._replace(candidates=[ids + b.after for ids in b.candidates]) for b in blanks]
        width = max(len(blank.candidates) for blank in blanks)
        rows, picks, start = list[_Row](), list[tuple[int, int, int]](), 0
        for question, blank in enumerate(blanks):
            for row in _rows(blank, network, tokenizer):
                for index, places in row.reads.items():
                    ids, owner = blank.candidates[index], question * width + index
                    picks += [(start + place, id_, owner) for place, id_ in zip(places, ids, strict=True)]
                rows.append(row)
                start += row.length
        places_, ids_, owners = torch.tensor(picks).T
        read, within = places_.unique(return_inverse=True)
        lengths = owners.bincount(minlength=len(blanks) * width).view(-1, width)
        theirs = lengths[torch.zeros_like(read).scatter_(0, within, owners // width)]  # [read, candidates]
        return cls(
            _layout(rows, network),
            torch.tensor([token for row in rows for part in (row.tokens, *row.branches) for token in part]),
            read,
            torch.stack([within, ids_, owners]),
            lengths,
            within.bincount() == theirs.count_nonzero(dim=1),
            ((theirs == theirs[:, :1]) | (theirs == 0)).all(dim=1),
        )

    def scores(self, network: TokenPredictor, length_penalty: float, only_compared: bool = False) -> Tensor:
        """[questions, candidates]: summed log-probabilities over a power of the length; -inf for none.

        If they are `only_compared`, a normaliser that all share cancels. It is given no gradient, since
        what rounding left of one would be blown up by Adam into steps for the whole vocabulary.
        """
        prompts = network.cloze and network.cloze.prompts
        hook = prompts and network.token_embedding.register_forward_hook(partial(self._prompted, prompts()))
        with hook or nullcontext():
            logits = network.logits(self.tokens.clamp_min(0), self.layout, self.read)
        within, ids, owners = self.picks
        totals = (logits := logits.float()).logsumexp(dim=1)
        if only_compared:
            totals = totals.detach().where(self.common & (self.even | (not length_penalty)), totals)
        picked = logits.flatten().index_select(0, within * logits.size(1) + ids)
        chances = picked - totals.index_select(0, within)
        sums = chances.new_zeros(self.lengths.numel()).index_add(0, owners, chances).view_as(self.lengths)
        return (sums / self.lengths.clamp_min(1) ** length_penalty).masked_fill(self.lengths == 0, -torch.inf)

    def _prompted(self, vectors: Tensor, table: Any, inputs: Any, embedded: Tensor) -> Tensor:
        tokens = self.tokens if embedded.ndim == 2 else self.layout.pad(self.tokens)  # as in an HFModel
        return torch.where(tokens[..., None] < 0, F.embedding((-1 - tokens).clamp_min(0), vectors), embedded)


def _rows(blank: Blank, network: TokenPredictor, tokenizer: Tokenizer) -> list[_Row]:
    opening, closing = tokenizer.affixes
    before, after = opening + blank.before, blank.after + closing
    rows: dict[int, _Row] = {}
    for index, ids in enumerate(blank.candidates):
        if network.fills_blanks:
            trunk = [*before, tokenizer.required_id("mask"), *after, tokenizer.required_id("span_start")]
            rows.setdefault(0, _Row(trunk, len(before))).grow(index, ids)
        elif network.architecture.causal:
            own = 0 if network.capabilities.tree_layouts or len(ids) == 1 else 1 + index
            rows.setdefault(own, _Row(before or [tokenizer.start_id])).grow(index, ids)
        else:  # a mask for each token
            masked = _Row([*before, *[tokenizer.required_id("mask")] * len(ids), *after])
            rows.setdefault(len(ids), masked).reads[index] = list(range(len(before), len(before) + len(ids)))
    return list(rows.values())


def _layout(rows: Sequence[_Row], network: TokenPredictor) -> Layout:
    infills = network.fills_blanks
    layout = Layout.of([row.length for row in rows], causal=infills or network.architecture.causal)
    if not (infills or any(len(row.branches) > 1 for row in rows)):
        return layout
    positions, within, reach = list[int](), list[int](), list[list[int]]()
    for row in rows:
        trunk = len(row.tokens)
        depths = [depth for branch in row.branches for depth in range(len(branch))]
        if infills:
            positions += [*range(trunk - 1), *[row.blank] * (1 + len(depths))]
            within += [*[0] * (trunk - 1), 1, *(2 + depth for depth in depths)]
        else:
            positions += [*range(trunk), *(trunk + depth for depth in depths)]
        ends = [layout.width] * trunk
        for branch in row.branches:
            ends += [len(ends) + len(branch)] * len(branch)
        reach.append([*ends, *[layout.width] * (layout.width - len(ends))])
    layout = replace(layout, positions=torch.tensor(positions), reach=torch.tensor(reach))
    if not infills:
        return layout
    prefixes = torch.tensor([len(row.tokens) - 1 for row in rows])
    return replace(layout, span_positions=torch.tensor(within), prefixes=prefixes)


@torch.inference_mode()
def blank_scores(
    network: TokenPredictor,
    tokenizer: Tokenizer,
    blanks: Sequence[Blank],
    length_penalty: float,
    ends_at_blank: bool = True,
) -> list[Tensor]:
    """[candidates] for each."""
    scores = dict[int, Tensor]()
    for batch in batch_by_length(
        [count_blank_tokens(blank, ends_at_blank) for blank in blanks], network.device, progress=True
    ):
        inputs = Candidates.of([blanks[index] for index in batch], network, tokenizer, ends_at_blank)
        own = inputs.to(network.device).scores(network, length_penalty).cpu().double()
        scores.update(zip(batch, own, strict=True))
    return [scores[index][: len(blank.candidates)] for index, blank in enumerate(blanks)]


def count_blank_tokens(blank: Blank, ends_at_blank: bool) -> int:
    """About how many a model reads to score it."""
    rows = len(set(map(len, blank.candidates))) if ends_at_blank else len(blank.candidates)
    return blank.length * rows + sum(len(ids) - 1 for ids in blank.candidates)


def cloze_scores(
    network: Network, tokenizer: Tokenizer, task: ClozeTask, questions: Sequence[ClozeRow]
) -> list[Tensor]:
    """Of a model that was fine-tuned with a pattern."""
    head = network.cloze
    assert isinstance(network, TokenPredictor) and head is not None
    blanks = [task.blank(question, tokenizer, head.seq_len) for question in questions]
    warning = f"{{count:,}} of {{total:,}} rows were truncated to {head.seq_len:,} tokens"
    warn_of_count(warning, sum(blank.truncated for blank in blanks), len(blanks))
    return blank_scores(network, tokenizer, blanks, head.length_penalty, task.pattern.ends_at_blank)


def cloze_answer(scores: Tensor, question: ClozeRow, task: ClozeTask) -> Answer:
    if task.labels:
        return class_answer(scores, TaskConfig(CLASSIFICATION, tuple(task.labels)))
    return choice_answer(
        scores[: len(question.candidates)], Question("", question.candidates, None, question.answers_from)
    )


def build_cloze_pipeline(network: Network, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """A language model that was fine-tuned to answer in a pattern's blank."""
    task = adapt_cloze_task(network, sample)
    if task.choice_columns:
        columns = QuestionColumns([], list(task.choice_columns))
        counting = columns.with_numbering(sample.rows, [task.label_column], task.answers_from)
        task = replace(task, answers_from=counting.answers_from)

    def run(rows: Sequence[Row]) -> list[Answer]:
        questions = [task.read_row(row) for row in rows]
        scores = cloze_scores(network, tokenizer, task, questions)
        return [cloze_answer(own, question, task) for own, question in zip(scores, questions, strict=True)]

    for column in task.pattern.columns:
        if not any(row.has(column) for row in sample.rows):
            sample.rows[0].value(
                column, sample.text.key
            )  # which raises: or else every row would pass for empty
    nothing = dict.fromkeys(["prediction", "probabilities"]) if task.labels else NO_CHOICE
    return Pipeline(
        [*task.pattern.columns, *task.choice_columns],
        run,
        nothing,
        NO_TEXT,
        check=check_each_row(task.read_row),
    )


def adapt_cloze_task(network: Network, sample: TableSample) -> ClozeTask:
    """The model's own, for a table that may call its columns otherwise."""
    assert network.cloze is not None
    task: ClozeTask = network.cloze.task
    rows, text, _ = sample
    own = list(task.text_columns)
    if task.choice_columns:
        found = find_question_columns(sample, own, task.choice_columns)
        columns, task = found.context, replace(task, choice_columns=found.choices)
    elif len(own) > 2:
        columns = text.names or own
    else:
        columns = find_text_columns(rows, text.with_default(own, rows[0]), [task.label_column])
    check_column_count(rows, own, columns, text)
    if sorted(map(normalize_name, columns)) == sorted(map(normalize_name, own)):
        return task
    if not set(task.pattern.columns) <= set(own):
        raise ModelError(
            "The text_columns in the model's etude_cloze.json or model.json are not its pattern's."
        )
    return replace(task, text=rename_fields(task.text, dict(zip(own, columns, strict=True))))
