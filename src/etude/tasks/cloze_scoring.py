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
from etude.model.backbone import as_embedded
from etude.model.config import CLASSIFICATION, TaskConfig
from etude.model.layout import Layout, Movable
from etude.model.networks import Network, TokenPredictor
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    check_column_count,
    check_each_row,
    join_batches,
    map_by_length,
    warn_of_count,
)
from etude.tasks.choice import NO_CHOICE, Question, QuestionColumns, choice_answer, find_question_columns
from etude.tasks.classification import class_answers
from etude.tasks.cloze import Blank, ClozeRow, ClozeTask, rename_fields


@dataclass
class _TreeRow:
    """One row of the batch: a trunk of tokens, and branches that see the trunk but not each other."""

    tokens: list[int]
    blank: int = 0  # where an infilling model's mask is
    branches: list[list[int]] = field(default_factory=list)
    outputs: dict[int, list[int]] = field(default_factory=dict)  # where each candidate's tokens are predicted

    def add_candidate(self, index: int, candidate: list[int]) -> None:
        """Add a branch for a candidate, unless another has the same inputs."""
        inputs = candidate[:-1]
        if inputs not in self.branches:
            self.branches.append(inputs)
        first = len(self.tokens) + sum(map(len, self.branches[: self.branches.index(inputs)]))
        self.outputs[index] = [len(self.tokens) - 1, *range(first, first + len(inputs))]

    @property
    def length(self) -> int:
        return len(self.tokens) + sum(map(len, self.branches))


@dataclass(frozen=True)
class Candidates(Movable):
    """A batch of blanks, laid out so that the candidates of one share as much computation as they can."""

    layout: Layout
    tokens: Tensor  # [tokens]; a prompt's is negative
    output_positions: Tensor  # [outputs], into the tokens
    picks: Tensor  # [3, scored]: each candidate token's index among the outputs, its id, and its candidate
    lengths: Tensor  # [questions, candidates], 0 where a question has fewer
    common: Tensor  # [outputs]: whether all of a question's candidates have a token there
    even: Tensor  # [outputs]: whether that question's are of one length

    @classmethod
    def of(
        cls, blanks: Sequence[Blank], network: TokenPredictor, tokenizer: Tokenizer, ends_at_blank: bool
    ) -> "Candidates":
        """Batch the blanks. Unless the pattern `ends_at_blank`, a causal model also scores what follows."""
        if network.architecture.causal and not ends_at_blank:
            blanks = [b._replace(candidates=[ids + b.after for ids in b.candidates]) for b in blanks]
        most = max(len(blank.candidates) for blank in blanks)
        rows, picks, start = list[_TreeRow](), list[tuple[int, int, int]](), 0
        for question, blank in enumerate(blanks):
            for row in _build_rows(blank, network, tokenizer):
                for index, places in row.outputs.items():
                    ids, owner = blank.candidates[index], question * most + index
                    picks += [(start + place, id_, owner) for place, id_ in zip(places, ids, strict=True)]
                rows.append(row)
                start += row.length
        places_, ids_, owners = torch.tensor(picks).T
        output_positions, within = places_.unique(return_inverse=True)
        lengths = owners.bincount(minlength=len(blanks) * most).view(-1, most)
        rival_lengths = lengths[torch.zeros_like(output_positions).scatter_(0, within, owners // most)]
        return cls(
            _build_layout(rows, network),
            torch.tensor([token for row in rows for part in (row.tokens, *row.branches) for token in part]),
            output_positions,
            torch.stack([within, ids_, owners]),
            lengths,
            within.bincount() == rival_lengths.count_nonzero(dim=1),
            ((rival_lengths == rival_lengths[:, :1]) | (rival_lengths == 0)).all(dim=1),
        )

    def scores(self, network: TokenPredictor, length_penalty: float, only_compared: bool = False) -> Tensor:
        """Return [questions, candidates]: summed log-probabilities over a power of the length, -inf for none.

        If they are `only_compared`, a normaliser that all share cancels. It is given no gradient, since what
        rounding left of one would be blown up by Adam into steps for the whole vocabulary.
        """
        prompts = network.cloze and network.cloze.prompts
        embedding = network.token_embedding
        hook = prompts and embedding.register_forward_hook(partial(self._insert_prompts, prompts()))
        with hook or nullcontext():
            logits = network.logits(self.tokens.clamp_min(0), self.layout, self.output_positions)
        within, ids, owners = self.picks
        logits = logits.float()
        totals = logits.logsumexp(dim=1)
        if only_compared:
            totals = totals.detach().where(self.common & (self.even | (not length_penalty)), totals)
        picked = logits.flatten().index_select(0, within * logits.size(1) + ids)
        log_probs = picked - totals.index_select(0, within)
        sums = log_probs.new_zeros(self.lengths.numel()).index_add(0, owners, log_probs).view_as(self.lengths)
        return (sums / self.lengths.clamp_min(1) ** length_penalty).masked_fill(self.lengths == 0, -torch.inf)

    def _insert_prompts(self, vectors: Tensor, module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        tokens = as_embedded(self.tokens)
        return torch.where(tokens[..., None] < 0, F.embedding((-1 - tokens).clamp_min(0), vectors), embedded)


def _build_rows(blank: Blank, network: TokenPredictor, tokenizer: Tokenizer) -> list[_TreeRow]:
    opening, closing = tokenizer.affixes
    before, after = opening + blank.before, blank.after + closing
    rows: dict[int, _TreeRow] = {}
    for index, ids in enumerate(blank.candidates):
        if network.fills_blanks:
            trunk = [*before, tokenizer.required_id("mask"), *after, tokenizer.required_id("span_start")]
            rows.setdefault(0, _TreeRow(trunk, len(before))).add_candidate(index, ids)
        elif network.architecture.causal:
            own = 0 if network.capabilities.tree_layouts or len(ids) == 1 else 1 + index
            rows.setdefault(own, _TreeRow(before or [tokenizer.start_id])).add_candidate(index, ids)
        else:  # a mask for each token
            masked = _TreeRow([*before, *[tokenizer.required_id("mask")] * len(ids), *after])
            rows.setdefault(len(ids), masked).outputs[index] = [len(before) + at for at in range(len(ids))]
    return list(rows.values())


def _build_layout(rows: Sequence[_TreeRow], network: TokenPredictor) -> Layout:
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


@torch.no_grad()
def blank_scores(
    network: TokenPredictor,
    tokenizer: Tokenizer,
    blanks: Sequence[Blank],
    length_penalty: float,
    ends_at_blank: bool = True,
) -> list[Tensor]:
    """Return [candidates] of scores for each blank."""
    most = max(len(blank.candidates) for blank in blanks)

    def run(batch: list[int]) -> Tensor:
        inputs = Candidates.of([blanks[index] for index in batch], network, tokenizer, ends_at_blank)
        own = inputs.to(network.device).scores(network, length_penalty)
        return F.pad(own, (0, most - own.size(1)))

    lengths = [count_blank_tokens(blank, ends_at_blank) for blank in blanks]
    joined = join_batches(map_by_length(run, lengths, network.device)).double()
    return [own[: len(blank.candidates)] for own, blank in zip(joined, blanks, strict=True)]


def count_blank_tokens(blank: Blank, ends_at_blank: bool) -> int:
    """Estimate how many tokens a model reads to score a blank."""
    rows = len(set(map(len, blank.candidates))) if ends_at_blank else len(blank.candidates)
    return blank.length * rows + sum(len(ids) - 1 for ids in blank.candidates)


def cloze_scores(
    network: Network, tokenizer: Tokenizer, task: ClozeTask, questions: Sequence[ClozeRow]
) -> list[Tensor]:
    """Return [candidates] of scores for each row, from a model that was fine-tuned with a pattern."""
    head = network.cloze
    assert isinstance(network, TokenPredictor) and head is not None
    blanks = [task.blank(question, tokenizer, head.seq_len) for question in questions]
    warning = f"{{count:,}} of {{total:,}} rows were truncated to {head.seq_len:,} tokens"
    warn_of_count(warning, sum(blank.truncated for blank in blanks), len(blanks))
    return blank_scores(network, tokenizer, blanks, head.length_penalty, task.pattern.ends_at_blank)


def cloze_answer(scores: Tensor, question: ClozeRow, task: ClozeTask) -> Answer:
    """Return a row's answer, as a classifier's if the task has labels, and else as for multiple choice."""
    if task.labels:
        return class_answers(scores[None], TaskConfig(CLASSIFICATION, tuple(task.labels)))[0]
    choices = Question("", question.candidates, None, question.answers_from)
    return choice_answer(scores[: len(question.candidates)], choices)


def build_cloze_pipeline(network: Network, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline of a language model that was fine-tuned to answer in a pattern's blank."""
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
        if not any(row.has(column) for row in sample.rows):  # every row would pass for empty
            sample.rows[0].value(column, sample.text.key)  # raises the error for a missing column
    empty = dict.fromkeys(["prediction", "probabilities"]) if task.labels else NO_CHOICE
    inputs = [*task.pattern.columns, *task.choice_columns]
    return Pipeline(inputs, run, empty, NO_TEXT, check=check_each_row(task.read_row))


def adapt_cloze_task(network: Network, sample: TableSample) -> ClozeTask:
    """Return the model's own task, for a table that may have other names for its columns."""
    assert network.cloze is not None
    task: ClozeTask = network.cloze.task
    rows, text, _, _ = sample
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
