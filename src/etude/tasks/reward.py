"""Reward models: a sequence classifier with one output scores a conversation that ends in an answer."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from etude.config.settings import Settings
from etude.data.chat.columns import PAIRED_ANSWERS, ChatColumns
from etude.data.chat.messages import Conversation
from etude.data.chat.preferences import (
    UNUSABLE,
    PreferenceColumns,
    PreferenceDatasetBuilder,
    PreferenceRecord,
    bare_text_error,
    unpack_input,
)
from etude.data.chat.prompt_format import PromptFormat
from etude.data.chat.template import TUNED_ON_CHAT
from etude.data.chat.whole import WholeEncoder, needs_template
from etude.data.io.columns import ColumnChoice, find_columns
from etude.data.io.rows import (
    Row,
    find_decimal_mark,
    is_blank,
    naming_place,
    normalize_name,
    parse_number,
    quote_value,
)
from etude.data.text.encode import EncodedText
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError
from etude.model.config import CLASSIFICATION, REWARD, TAGGING, TaskConfig
from etude.model.heads import RewardModel, TaskNetwork
from etude.model.networks import Network
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_each_row,
    run_head,
    warn_of_count,
)
from etude.tasks.metrics import safe_divide
from etude.utils.logging import logger

_MARGIN_KEY = "objective.margin_column"
_UNNAMED = ColumnChoice(None, "a column's name")
# The columns that show that a table is for a reward model, and not for a reranker or a regression.
_REWARD_COLUMNS = (*PAIRED_ANSWERS, "messages", "prompt completion", "prompt response", "prompt answer")
_NO_PREFERENCE: Answer = dict.fromkeys(["prediction", "chosen_score", "rejected_score"])


@dataclass(frozen=True)
class RewardRecord(PreferenceRecord):
    """A pair, and by how much its chosen answer should win."""

    margin: float


class RewardDatasetBuilder(PreferenceDatasetBuilder):
    """Reads pairs of answers with their margins."""

    pad_id: int | None = None  # of a reward model that the run goes on training

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """Give the tokenizer a pad token. An encoder's gets no chat template, since it has pairs of texts."""
        if self.pad_id in tokenizer.special_tokens:
            tokenizer = tokenizer.with_settings(pad_token=tokenizer.special_tokens[self.pad_id])
        reads_pairs = tokenizer.special_token("cls") and not tokenizer.settings.get("chat_template")
        return tokenizer.for_labelling() if reads_pairs else super().fitted(tokenizer.for_labelling())

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[PreferenceRecord | None], Settings]:
        pairs, settings = super()._interpret(rows, given)
        named = ColumnChoice(self._options["margin_column"], _MARGIN_KEY)
        columns = [] if named.columns == [] else find_columns(rows, named, ["margin"])
        if len(columns) > 1:
            raise ConfigError(f"{_MARGIN_KEY} should name one column.")
        margins = _read_margins(rows, columns[0]) if columns else [0.0] * len(rows)
        records: list[PreferenceRecord | None] = [
            pair and RewardRecord(**vars(pair), margin=margin)
            for pair, margin in zip(pairs, margins, strict=True)
        ]
        return records, settings | {_MARGIN_KEY: columns}


def _read_margins(rows: Sequence[Row], column: str) -> list[float]:
    """Read each row's margin, which is zero where it has none."""
    logger.info(f"Each chosen answer should win by its {column!r}; {_MARGIN_KEY}=[] trains without")
    cells = [row.value(column) if row.has(column) else None for row in rows]
    mark, margins = find_decimal_mark(cells), []
    for row, cell in zip(rows, cells, strict=True):
        margin = 0.0 if is_blank(cell) else parse_number(cell, mark)
        if margin is None or margin < 0:
            raise row.error(
                f"{column!r} should be a number of 0 or more, not {quote_value(cell)}. "
                f"{_MARGIN_KEY}=[] trains without margins"
            )
        margins.append(margin)
    return margins


def is_reward_model(network: Network) -> bool:
    """Return whether the network gives a text one score, whoever trained it and for whatever."""
    task = network.architecture.task
    return bool(task and task.kind != TAGGING and len(task.outputs) == 1 and not network.architecture.audio)


def check_reward_model(network: Network, name: str) -> None:
    """Raise unless the network, which the user calls `name`, can serve as a reward model."""
    if not is_reward_model(network):
        task, kind = network.architecture.task, "speech" if network.architecture.audio else network.kind
        outputs = f" with {len(task.outputs):,} outputs" if task and kind == CLASSIFICATION else ""
        raise ModelError(
            f"{name} is a {kind} model{outputs}, but a reward model is a sequence classifier with one "
            "output. `etude train reward` makes one."
        )


class Scorer:
    """Scores conversations with a reward model. Every rank must make the same calls."""

    def __init__(self, network: Network, tokenizer: Tokenizer, chats: bool) -> None:
        assert isinstance(network, TaskNetwork)
        self._network, causal = network, network.architecture.causal
        # Only Etude records the columns of the labels, and its exports pad as their tokenizers do.
        pad_id = tokenizer.special_id("pad") if network.task.label_columns else network.saved_pad_id
        # Without a pad token, a decoder's class in `transformers` takes one row at a time.
        self._takes_batches = pad_id is not None or network.hf_model is None or not causal
        # A decoder is trained only on whole rows, so it is given all of a row that it can read.
        limit = network.architecture.context if causal else network.seq_len
        self._encoder = WholeEncoder(tokenizer, causal, chats, limit, pad_id)

    def encode(self, conversation: Conversation, row: Row | None = None) -> EncodedText:
        """Encode a conversation that ends in an answer. An error names the `row` that it is from."""
        with naming_place(row.place) if row else nullcontext():
            return self._encoder.encode(conversation)

    def score(self, encoded: Sequence[EncodedText]) -> list[float]:
        """Return the score of each encoded conversation, and warn of those that were truncated."""
        warning = f"{{count:,}} of {{total:,}} conversations were truncated to {self._encoder.limit:,} tokens"
        warn_of_count(warning, sum(row.truncated for row in encoded), len(encoded))
        # Equal rows are scored once. In different batches, rounding would break their tie.
        distinct = {(row.ids.tobytes(), row.types.tobytes()): row for row in encoded}
        rows = list(distinct.values())
        parts = [rows] if self._takes_batches else [[row] for row in rows]
        values = [score for part in parts for score in run_head(self._network, part)[:, -1].tolist()]
        scores = dict(zip(distinct, values, strict=True))
        return [scores[row.ids.tobytes(), row.types.tobytes()] for row in encoded]


class PairScores(NamedTuple):
    """The rewards of a pair's two answers."""

    chosen: float
    rejected: float
    truncated: bool

    def answer(self) -> Answer:
        """Return the fields that `etude predict` adds to the pair's row."""
        preferred = "chosen" if self.chosen > self.rejected else "rejected"
        values = "tie" if self.chosen == self.rejected else preferred, self.chosen, self.rejected
        return dict(zip(_NO_PREFERENCE, values, strict=True))


class PairScorer:
    """Reads the rows of a table of pairs, and scores both answers of each."""

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        sample: Sequence[Row],
        prompt: ColumnChoice,
        answers: ColumnChoice,
        chat: bool | None = None,
    ) -> None:
        """`sample` shows what the columns mean, and unless `chat` is given whether they need the template."""
        assert isinstance(network, TaskNetwork)
        sample, task = list(map(unpack_input, sample)), network.task
        if task.kind == REWARD:
            prompt = prompt.with_default(task.text_columns, sample[0])
            answers = answers.with_default(task.label_columns, sample[0])
        self.columns = PreferenceColumns.find(sample, prompt, answers, _UNNAMED, PromptFormat.of(tokenizer))
        if chat is None:
            records = list(map(self.columns.read, sample))
            is_bare = any(map(self.columns.is_bare_text, compress(sample, records)))
            conversations = [record.conversation for record in records if record]
            chat = needs_template(tokenizer, conversations) and (
                not is_bare or TUNED_ON_CHAT in tokenizer.settings
            )
        self.chats, self._scorer = chat, Scorer(network, tokenizer, chat)

    def read(self, row: Row) -> PreferenceRecord | None:
        """Read a row as a pair, or return None if its answers are equal or one is empty."""
        row = unpack_input(row)
        record = self.columns.read(row)
        if record and self.chats and self.columns.is_bare_text(row):
            raise bare_text_error(row)
        return record

    def score(self, pairs: Sequence[tuple[Row, PreferenceRecord]]) -> list[PairScores]:
        """Return the scores of each pair, which comes after its row."""
        encoded = [self._scorer.encode(each, row) for row, record in pairs for each in record.conversations]
        scores = self._scorer.score(encoded)
        cut = [
            first.truncated or second.truncated
            for first, second in zip(encoded[::2], encoded[1::2], strict=True)
        ]
        return list(map(PairScores, scores[::2], scores[1::2], cut))


def count_wins(difference: float) -> float:
    """Return what a pair adds to the accuracy, from how far its chosen answer is ahead. A tie counts half."""
    return 0.5 if difference == 0 else float(difference > 0)


def longer_answer_wins(record: PreferenceRecord) -> float:
    """Return what a pair adds to the accuracy of preferring the answer with more characters."""
    chosen, rejected = map(len, record.answer_texts())
    return count_wins(chosen - rejected)


def is_asked_for_rewards(network: Network, sample: TableSample) -> bool:
    """Return whether a table is for a reward model, and the network may be one that another trainer made."""
    task = network.architecture.task
    is_foreign = task is not None and is_reward_model(network) and not task.label_columns
    return is_foreign and not sample.text.names and bool(find_columns(sample.rows, _UNNAMED, _REWARD_COLUMNS))


def build_reward_pipeline(network: Network, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that scores a table like `sample`, whose rows have one answer each or two."""
    assert isinstance(network, TaskNetwork)
    named = sample.choices.with_default(network.task.label_columns, sample.rows[0])
    if len(find_columns(sample.rows, named, PAIRED_ANSWERS)) > 1:
        return _build_pair_pipeline(PairScorer(network, tokenizer, sample.rows, sample.text, named))
    first = sample.rows[0]
    prompt = sample.text.with_default(["messages"], first).with_default(network.task.text_columns, first)
    columns = ChatColumns.find(
        sample.rows, prompt, sample.choices, _UNNAMED, prompt_format=PromptFormat.of(tokenizer)
    )
    # A `label` of false marks a bad answer, which cannot be trained on but can be scored.
    columns = replace(columns, extras=[name for name in columns.extras if normalize_name(name) != "label"])

    def read(row: Row) -> Conversation:
        conversation = columns.conversation(row)
        if conversation.messages[-1]["role"] != "assistant":
            raise row.error("it should end in an assistant's message, which is the answer to score")
        return conversation

    scorer = Scorer(network, tokenizer, needs_template(tokenizer, [columns.conversation(sample.rows[0])]))

    def run(rows: Sequence[Row]) -> list[Answer]:
        return [
            {"prediction": score} for score in scorer.score([scorer.encode(read(row), row) for row in rows])
        ]

    inputs = [columns.completion] if columns.completion else columns.prompt  # whichever has the answer
    return Pipeline(
        inputs,
        run,
        {"prediction": None},
        "no answer, so their prediction is null",
        check=check_each_row(read),
    )


def _build_pair_pipeline(scorer: PairScorer) -> Pipeline[Answer]:
    def run(rows: Sequence[Row]) -> list[Answer]:
        records = list(map(scorer.read, rows))
        pairs = [(row, record) for row, record in zip(rows, records, strict=True) if record]
        warning = f"{{count:,}} of {{total:,}} rows have {UNUSABLE}, so their prediction is null"
        warn_of_count(warning, len(rows) - len(pairs), len(rows))
        scores = iter(scorer.score(pairs))
        return [next(scores).answer() if record else dict(_NO_PREFERENCE) for record in records]

    inputs = [scorer.columns.chosen, scorer.columns.rejected]
    return Pipeline(inputs, run, _NO_PREFERENCE, NO_TEXT, check=check_each_row(scorer.read))


def _metrics(tallies: Mapping[str, Tensor], task: TaskConfig) -> dict[str, float]:
    wins, pairs = tallies["right"].tolist()
    metrics = {"accuracy": safe_divide(wins, pairs)}
    if "margin" in tallies:  # which the baseline lacks
        metrics["margin"] = safe_divide(float(tallies["margin"]), pairs)
    return metrics


REWARD_MODELLING = Task(
    kind=RewardModel.kind,
    reader=RewardDatasetBuilder,
    head=RewardModel,
    stock_class="ForSequenceClassification",
    metrics=_metrics,
    pipeline=build_reward_pipeline,
    outputs=("score",),
    title="reward model",
    hub_task="text-classification",
    peft_task="SEQ_CLS",
)
