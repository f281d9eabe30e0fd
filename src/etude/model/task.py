"""What a network with a task's head predicts, and from which columns."""

from dataclasses import dataclass

from etude.data.labelled.heads import SavedHead

CLASSIFICATION, CHOICE, TAGGING = TASK_KINDS = "classification", "choice", "tagging"
MIX = "mix"
# A head from elsewhere scores on a scale of a few units, which is no start for a target on another.
_USUAL_SCORES = 0.1, 10.0
_MOST_WIDTH_RATIO = 10


@dataclass(frozen=True)
class TaskConfig:
    kind: str
    labels: tuple[str, ...]  # one for each output, unless it has `one_logit`
    problem: str = "single_label"
    text_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    choice_columns: tuple[str, ...] = ()
    audio_column: str | None = None
    layer: int | str | None = None  # of a speech model: the depth that its head reads, or MIX
    tag_names: tuple[str, ...] = ()  # for data that gives tags as numbers
    seq_len: int | None = None  # that it was trained on
    # A regression head learns numbers near one, whatever the target's unit. Exporting folds these in.
    shift: float = 0.0
    scale: float = 1.0
    # These two show a later run whether its numbers are of the same kind as a regression's.
    target_range: tuple[float, ...] = ()  # the 5th and the 95th percentile
    whole_targets: bool = False
    numbered: bool = True  # False if the order of the labels comes from sorting their names
    one_logit: bool = False  # whether its two classes share one output: the log-odds of the second
    thresholds: tuple[float, ...] = ()  # the probability above which each of several labels is chosen
    answers_from: int = 0  # the number that its training data gave to a question's first choice
    segment_columns: tuple[str, ...] | None = None  # of a speech model: as data.segment_columns gave them

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each row of the head."""
        return self.labels[-1:] if self.one_logit else self.labels

    @property
    def head(self) -> SavedHead:
        from_elsewhere = not self.label_columns
        yes_or_no = (
            self.one_logit
            or self.kind == CHOICE
            or (self.problem == "regression" and from_elsewhere and len(self.labels) == 1)
        )
        return SavedHead(
            self.labels, self.problem, self.kind == TAGGING, self.numbered, yes_or_no, self.whole_targets
        )

    def rows_in(self, saved: "TaskConfig | None") -> list[int | None] | None:
        """For each row of this task's head, the row of the saved head to start from, or None for a new row.

        The result is None altogether if the saved head was trained for something else.
        """
        if saved is None or (saved.kind == TAGGING) != (self.kind == TAGGING):
            return None
        if self.problem == "regression":
            return list(range(len(self.labels))) if self._has_target_of(saved) else None
        if self.one_logit or self.kind == CHOICE:
            return [0] if saved.head.yes_or_no else None
        if saved.problem == "regression" or saved.kind == CHOICE:
            return None
        rows = saved.head.rows_for(self.labels, self.numbered and self.kind != TAGGING)
        if rows and saved.one_logit:  # the first class had a logit of zero, as a new row has
            return [0 if row == 1 else None for row in rows]
        return rows

    def _has_target_of(self, saved: "TaskConfig") -> bool:
        """Whether a saved head's numbers are in the unit of this regression's, as far as can be known."""
        if saved.problem == "regression" and saved.labels == self.labels:
            # A column's name alone shows little, since many are called `label` or `score`.
            return not (saved.target_range and self.target_range) or _alike(
                saved.target_range, self.target_range
            )
        least, most = _USUAL_SCORES
        return saved.head.yes_or_no and self.scale >= least and abs(self.shift) + self.scale <= most


def _alike(*ranges: tuple[float, ...]) -> bool:
    """Whether ranges of numbers overlap, and have widths of the same order."""
    lows, highs = zip(*ranges, strict=True)
    widths = [high - low for low, high in ranges]
    return max(lows) <= min(highs) and max(widths) <= _MOST_WIDTH_RATIO * min(widths)
