"""Recordings with their transcripts, and the form in which two transcripts are compared."""

import unicodedata
from collections.abc import Sequence

import regex

from etude.config.settings import Settings
from etude.data.audio.dataset import AudioDatasetBuilder, AudioRecord
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row
from etude.errors import ConfigError

_TRANSCRIPTS = ("text", "transcript", "transcription", "sentence", "normalized_text", "words")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:'[\p{L}\p{M}]+)*")


def normalize_transcript(text: str) -> str:
    """Return the words in lower case, with single spaces and no punctuation but an apostrophe within one."""
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("’", "'")))


def find_transcript_column(rows: Sequence[Row], text: ColumnChoice, label: ColumnChoice) -> str:
    """Return the column of transcripts, which a user may choose as the text or as the label."""
    if text.names and label.names and text.names != label.names:
        raise ConfigError(f"{text.key} and {label.key} both name the transcripts. Give one of them.")
    found = find_columns(rows, text if text.names else label, _TRANSCRIPTS)
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the transcript", f"{label.key} to one")
    return found[0]


def read_transcript(row: Row, column: str) -> str | None:
    """Return a row's transcript on one line, or None if it has no word."""
    text = row.as_answer(row.value(column), column)
    return " ".join(text.split()) if normalize_transcript(text) else None


class TranscriptDatasetBuilder(AudioDatasetBuilder):
    """Builds a dataset of recordings, each with its transcript as its target."""

    labelled = True
    _unusable_reason = "no usable recording or an empty transcript"

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[AudioRecord | None], Settings]:
        column = find_transcript_column(rows, self._text, self._label)
        records, found = self._read_clips(train_rows)
        texts = [read_transcript(row, column) for row in rows]
        records = [
            AudioRecord(record.clip, text) if record and text else None
            for record, text in zip(records, texts, strict=True)
        ]
        return records, found | {"data.label_column": column}
