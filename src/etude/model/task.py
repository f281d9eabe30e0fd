"""The stored description of a task's head: what it predicts, and from which columns."""

from dataclasses import dataclass

CLASSIFICATION, CHOICE, TAGGING = "classification", "choice", "tagging"  # kinds of heads: see `etude.tasks`
MIX = "mix"  # for `layer`: a learned mixture of all the layers


@dataclass(frozen=True)
class TaskConfig:
    """What a head was trained to predict. It is saved with the model, so its fields' names are fixed."""

    kind: str
    labels: tuple[str, ...]  # one for each output, unless the head has `one_logit`
    problem: str = "single_label"
    text_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    choice_columns: tuple[str, ...] = ()
    audio_column: str | None = None
    layer: int | str | None = None  # of a speech model: the depth that its head reads, or MIX
    tag_names: tuple[str, ...] = ()  # for data that gives tags as numbers
    seq_len: int | None = None  # that the model was trained with
    # A regression head learns numbers near one, whatever the target's unit. Exporting merges these in.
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
        """The name of each row of the head's weight."""
        return self.labels[-1:] if self.one_logit else self.labels

    @property
    def yes_or_no(self) -> bool:
        """Whether the head has one logit that is high for a yes, as a reranker's is."""
        # Only Etude records the columns of the labels. A lone score from elsewhere is taken for a reranker's.
        is_foreign_score = self.problem == "regression" and len(self.labels) == 1 and not self.label_columns
        return self.one_logit or self.kind == CHOICE or is_foreign_score
