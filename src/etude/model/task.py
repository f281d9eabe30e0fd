"""What a network with a task's head predicts, and from which columns."""

from dataclasses import dataclass

CLASSIFICATION, CHOICE, TAGGING = TASK_KINDS = "classification", "choice", "tagging"
MIX = "mix"


@dataclass(frozen=True)
class Task:
    kind: str
    labels: tuple[str, ...]  # one for each output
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

    def rows_in(self, saved: "Task | None") -> list[int] | None:
        """Where a saved head has each of these labels, if it was trained for the same task."""
        if saved is None or self.problem == "regression" or saved.kind != self.kind:
            return None
        same = saved.problem == self.problem and sorted(saved.labels) == sorted(self.labels)
        return [saved.labels.index(label) for label in self.labels] if same else None
