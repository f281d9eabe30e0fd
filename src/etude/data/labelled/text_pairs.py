"""Rows for embedding models: an anchor with a text that matches it and any that do not, or a scored pair."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etude.config.settings import Settings
from etude.data.io.columns import (
    NO_CHOICE,
    ClassName,
    ColumnChoice,
    column_names,
    find_columns,
    unclear_column_error,
)
from etude.data.io.rows import (
    Row,
    as_list,
    find_decimal_mark,
    format_names,
    is_blank,
    is_numeral,
    match_name,
    normalize_name,
    parse_number,
    quote_value,
)
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.utils.logging import logger

_ANCHORS = ("anchor", "query", "question", "title")
_SURE_POSITIVES = ("positive", "positives", "pos", "positive_passages")  # these say that the pair matches
_POSITIVES = (*_SURE_POSITIVES, "passage", "document", "context", "answer", "response", "text", "body")
_PAIRS = (
    *(f"{anchor} {positive}" for anchor in _ANCHORS for positive in _POSITIVES),
    *("sentence1 sentence2", "text1 text2", "question1 question2", "sentence_a sentence_b", "text_a text_b"),
    *("sent0 sent1", "text text_pair", "premise hypothesis"),
)
_NEGATIVE = re.compile(r"(hard)?neg(ative)?(s|passages|\d*)")
_SCORES: tuple[str, ...] = (
    "score",
    "similarity",
    "similarity_score",
    "relatedness_score",
    "label",
    "labels",
    "gold_label",
    "is_duplicate",
    "relevance",
    "relevance_score",
    "relevant",
    "is_relevant",
)
_MANY_DOCUMENTS = 200


class TextPair(NamedTuple):
    """An anchor, such as a query, with the texts that match it and those that do not."""

    anchor: str
    positives: Sequence[str]  # with a score there is one, which matches only as far as that says
    negatives: Sequence[str] = ()
    score: float | None = None


@dataclass(frozen=True)
class PairColumns:
    """Which columns of a table hold the parts of a `TextPair`."""

    anchor: str
    positive: str
    negatives: Sequence[str]
    score: str | None
    mark: str | None  # the decimal mark of the scores

    @classmethod
    def find(cls, rows: Sequence[Row], texts: ColumnChoice, label: ColumnChoice) -> "PairColumns":
        """Find the columns. After one chosen column of text, the chosen label is its positive."""
        if len(texts.names) == 1 and label.names:
            texts, label = texts._replace(columns=[*texts.names, *label.names]), NO_CHOICE
        found = find_columns(rows, texts, _PAIRS)
        if len(found) < 2:
            remedy = f"{texts.key} to the anchor, the text that matches it, and any negatives"
            raise unclear_column_error(rows[0], "each of a pair's texts", remedy)
        anchor, positive, *negatives = found
        if not texts.names:
            negatives = [name for name in column_names(rows) if _NEGATIVE.fullmatch(normalize_name(name))]
        usual = _SCORES
        if negatives or match_name(_SURE_POSITIVES, positive):  # then a score is of something else
            usual = () if negatives else tuple(name for name in _SCORES if re.search("label|relevan", name))
        scores = find_columns(rows, label, usual, found)
        if len(scores) > 1 or (negatives and label.names):
            raise DataError(f"{label.key} should name one column of scores, for pairs without negatives.")
        cells = [row.value(name) for name in scores for row in rows if row.has(name)]
        if scores and not label.names:
            _refuse_classes(rows[0], scores[0], cells, label.key)
        if not (scores or negatives or texts.names or match_name(_SURE_POSITIVES, positive)):
            _refuse_flags(rows, texts.key, label.key)
        return cls(anchor, positive, negatives, next(iter(scores), None), find_decimal_mark(cells))

    @property
    def texts(self) -> list[str]:
        """The columns of text, in the order in which they are chosen."""
        return [self.anchor, self.positive, *self.negatives]

    def describe(self) -> str:
        """Return a note that says how the table is read."""
        if self.score:
            return f"Reading {self.score!r} as the similarity of {self.anchor!r} and {self.positive!r}"
        against = f", and not {format_names(self.negatives)}" if self.negatives else ""
        return f"Each {self.anchor!r} is to match its {self.positive!r}{against}"

    def read(self, row: Row) -> TextPair | None:
        """Read a row, or return None if it lacks one of its two texts, or its score."""
        anchor, positives = row.text(self.anchor), _read_texts(row, self.positive)
        cell = row.value(self.score) if self.score else 0
        if is_blank(anchor) or not positives or is_blank(cell):
            return None
        if not self.score:
            negatives = [text for name in self.negatives if row.has(name) for text in _read_texts(row, name)]
            return TextPair(anchor, positives, negatives)
        score = float(cell) if isinstance(cell, bool) else parse_number(getattr(cell, "id", cell), self.mark)
        if score is None:
            raise row.error(f"{self.score!r} should be a number, not {quote_value(cell)}")
        if len(positives) > 1:
            raise row.error(f"{self.positive!r} should hold one text, since the row has one score")
        return TextPair(anchor, positives, score=score)


def _refuse_classes(row: Row, column: str, cells: Sequence[Any], key: str) -> None:
    """Refuse a `label` of names or of three classes. Those of inference are in no order of similarity."""
    values = {cell for cell in cells if isinstance(cell, str | int | float) and not is_blank(cell)}
    has_names = any(
        isinstance(cell, ClassName) or not (is_numeral(cell) or cell in (0, 1)) for cell in values
    )
    has_three = not has_names and {parse_number(cell, ".") for cell in values} - {-1} == {0, 1, 2}
    if "label" in normalize_name(column) and (has_names or has_three):
        raise DataError(
            f"{row.path}: {column!r} seems to hold classes, and not how similar the two texts are. Keep only "
            f"the pairs that match, without that column; or if a higher number does mean more similar, "
            f"name it as {key}."
        )


def _refuse_flags(rows: Sequence[Row], text_key: str, label_key: str) -> None:
    """Refuse to take every pair for a match where a column of 0 and 1 may say that some are not."""
    for name in rows[0].fields:
        cells = {str(row.value(name)).lower() for row in rows if row.has(name)} - {"", "none"}
        if len(rows) > 2 and cells in ({"0", "1"}, {"0.0", "1.0"}, {"false", "true"}, {"no", "yes"}):
            raise DataError(
                f"{rows[0].path}: {name!r} may say which pairs match. If it does, name it as {label_key}, "
                f"with 0 and 1 in it. If all the pairs match, name their two columns as {text_key}."
            )


def _read_texts(row: Row, column: str) -> list[str]:
    """Read a text or a list of them, each of which may be an object with its `text` and a `title`."""
    value = row.value(column)
    items = as_list(value)
    if items is None or (isinstance(value, str) and not all(isinstance(each, str | dict) for each in items)):
        items = [value]  # such as `[1, 2]`, which is a text that looks like a list
    texts = []
    for item in items:
        parts = [item.get("title"), item["text"]] if isinstance(item, dict) and "text" in item else [item]
        texts.append(" ".join(row.as_text(part, column) for part in parts if not is_blank(part)))
    return list(filter(None, texts))


class PairDatasetBuilder(RowDatasetBuilder[TextPair]):
    """Builds a dataset of pairs, in which rows that share a text stay in one split."""

    _unusable_reason = "a text or the score missing"
    _by_document = False
    own_length: int | None = None  # the tokens that the starting model reads, if it has its own pooling

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """End each text with a token, which in a decoder is the only one that has seen all the others."""
        return tokenizer if self.own_length else tokenizer.closing_texts().for_labelling()

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[TextPair | None], Settings]:
        columns = PairColumns.find(rows, self._text, self._label)
        logger.info(columns.describe())
        records = list(map(columns.read, rows))
        if columns.score and len({record.score for record in records[:train_rows] if record}) == 1:
            raise DataError(
                f"Every row of {rows[0].path} has the same {columns.score!r}. If all its pairs match, leave "
                "that column out."
            )
        # Several queries on one passage would have it in training and in validation both. But a few answers
        # that many queries share are the very thing to learn, as is a corpus that held-out files search too.
        matches = [(each.anchor, each.positives[0]) for each in records if each and each.score is None]
        anchors, documents = (len({match[side] for match in matches}) for side in range(2))
        self._by_document = train_rows == len(rows) and _MANY_DOCUMENTS <= documents < 0.9 * anchors
        found = {"data.text_column": columns.texts, "data.label_column": columns.score}
        return records, found | {"data.seq_len": self.own_length}

    def _texts(self, record: TextPair) -> Sequence[str]:
        return [record.anchor, *record.positives, *record.negatives]

    def _identifying_texts(self, record: TextPair) -> Sequence[str]:
        if self._by_document:
            return record.positives[:1]
        return [record.anchor] if record.score is None else sorted(self._texts(record))
