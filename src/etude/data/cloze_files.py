"""Tables whose rows a pattern turns into texts with a blank."""

import re
from collections.abc import Hashable, Sequence

from etude.config.keys import Settings
from etude.data.cloze import ClozeRow, ClozeTask
from etude.data.cloze_presets import ClozeOptions, find_task, options_like
from etude.data.labels import merged_note, other_spellings
from etude.data.patterns import columns_in
from etude.data.questions import answers_from_in
from etude.data.row_files import RowFiles
from etude.data.rows import Row
from etude.data.summary_rows import refuse_summary_rows
from etude.privacy import quoted


class ClozeFiles(RowFiles[ClozeRow]):
    _saved_task: tuple[ClozeTask, float] | None = None

    def go_on_from(self, task: ClozeTask, length_penalty: float) -> None:
        """Keep a starting model's pattern and words, if the rows are for its task and the user gave none."""
        self._saved_task = task, length_penalty

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[ClozeRow | None], Settings]:
        options = ClozeOptions(**{name: self._options[name] for name in ClozeOptions.model_fields})
        kept: Settings = {}
        if self._saved_task and options == ClozeOptions():
            earlier, length_penalty = self._saved_task
            if own := options_like(earlier, rows[:given], self._text, self._label, self._grouping):
                # Its pattern begins with the prompts that objective.prompts would put there again.
                pattern = (
                    re.sub(r"^\[PROMPT:\d+\]", "", own.pattern or "")
                    if self._options["prompts"]
                    else own.pattern
                )
                options = own.model_copy(update={"pattern": pattern})
                kept = {"objective.length_penalty": length_penalty}
                kept |= {"objective.prompt_encoder": "none"} if earlier.pattern.prompts else {}
        task = find_task(rows[:given], options, self._text, self._label, self._grouping)
        if task.labels and not options.label_words:  # else a total would be refused as an unknown label
            refuse_summary_rows(rows, task.text_columns, task.label_column, "Delete it")
        summary = task.summary if rows[0].headed else quoted(task.summary)
        self._observer.note(f"Reading {summary}, to predict {rows[0].named(task.label_column)}")
        if task.labels and (merged := other_spellings(rows, task.label_column, task.labels)):
            self._observer.note(merged_note(merged))
        self._stratified = bool(task.labels)
        found = {
            "objective.pattern": task.text,
            "objective.label_words": dict(zip(task.labels, task.words, strict=True)) or None,
            "objective.choice_column": list(task.choice_columns) or None,
            "data.text_column": [*task.text_columns, *(c for w in task.words for c in columns_in(w))],
            "data.label_column": task.label_column,
        }
        questions = task.answered(rows, None, answers_from_in(self._options), "objective.answers_from")
        return [
            q if q.answer is not None and any(q.fields.values()) else None for q in questions
        ], found | kept

    def _texts(self, record: ClozeRow) -> Sequence[str]:
        return [*record.fields.values(), *record.candidates]

    def _stratum(self, record: ClozeRow) -> Hashable:
        return record.answer if self._stratified else None
