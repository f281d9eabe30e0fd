"""The tasks of `etude eval`, and their options. This imports no PyTorch, so that `--help` can list them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import Any, NamedTuple

from etude.data.io.columns import ColumnChoice, choose_input_column
from etude.errors import ConfigError, suggest

_SHOTS = ("shots", "shots_from", "seed")
_CONTEXT = ("context", "rope_theta", "rope_factor")
_SCORINGS = ("sum", "normalised", "passage")
_COMMON_OPTIONS = ("limit", "encoding", "text_column")


class EvalTask(NamedTuple):
    """One task of `etude eval`."""

    function: str  # `module:name`. It takes a `Model`, the data's path and the `EvalOptions`.
    options: tuple[str, ...] = ()  # those that it accepts beside the common ones
    headless: bool = False  # whether it reads hidden states alone, so that a model needs no head
    predicts: bool = True  # whether it has predictions for --output
    counts_unknown: bool = False  # whether it counts its text's unknown tokens itself

    def load(self) -> Callable[..., Any]:
        """Import the function that runs it."""
        return resolve_name(f"etude.evaluation.{self.function}")


EVAL_TASKS = {
    "perplexity": EvalTask(
        "perplexity:evaluate_perplexity", (*_CONTEXT, "stride", "wikitext"), counts_unknown=True
    ),
    "masked": EvalTask(
        "perplexity:evaluate_masked",
        (*_CONTEXT, "mask_probability", "generator"),
        predicts=False,
        counts_unknown=True,
    ),
    "lambada": EvalTask("perplexity:evaluate_lambada"),
    "answers": EvalTask(
        "answers:evaluate_answers", ("label_column", "chat", "max_new_tokens", "beams", "prefix", "pattern")
    ),
    "choice": EvalTask(
        "choice:evaluate_choice", ("label_column", "choice_column", "answers_from", "scoring", *_SHOTS)
    ),
    "classify": EvalTask(
        "classify:evaluate_classify", ("label_column", "audio_column", "pattern", "label_words", *_SHOTS)
    ),
    "tag": EvalTask("tagging:evaluate_tag", ("label_column",)),
    "qa": EvalTask("questions:evaluate_qa", ("label_column",)),
    "preference": EvalTask("preference:evaluate_preference", ("label_column", "chat")),
    "retrieval": EvalTask("embeddings:evaluate_retrieval", ("label_column", "dimensions"), headless=True),
    "similarity": EvalTask("embeddings:evaluate_similarity", ("label_column", "dimensions"), headless=True),
    "transcripts": EvalTask("transcripts:evaluate_transcripts", ("label_column", "audio_column", "language")),
    "seat": EvalTask("bias:evaluate_seat", headless=True),
    "crows": EvalTask("bias:evaluate_crows"),
    "probe": EvalTask(
        "probe:evaluate_probe",
        ("label_column", "audio_column", "fit_on", "layer", "per_frame", "window", "hidden", "seed"),
        headless=True,
    ),
}


@dataclass(frozen=True)
class EvalOptions:
    """The options of `etude eval`, under the names of its flags."""

    limit: int | None = None
    encoding: str | None = None
    text_column: str | Sequence[str] | None = None
    label_column: str | Sequence[str] | None = None
    choice_column: str | Sequence[str] | None = None
    answers_from: int | None = None
    context: int | None = None
    rope_theta: float | None = None
    rope_factor: float | None = None
    stride: int | None = None
    wikitext: bool = False
    mask_probability: float | None = None
    generator: str | None = None
    chat: bool | None = None
    max_new_tokens: int | None = None
    beams: int | None = None
    prefix: str | None = None
    language: str | None = None
    dimensions: int | None = None
    scoring: str = "sum"
    pattern: str | None = None
    label_words: Mapping[str, str] | None = None
    shots: int = 0
    shots_from: str | None = None
    seed: int = 0
    audio_column: str | None = None
    fit_on: str | None = None
    layer: int | str = -1
    per_frame: bool = False
    window: int = 1
    hidden: int = 0

    def check(self, task: str) -> None:
        """Refuse an unknown task, an option that the task does not take, and a value out of range."""
        if task not in EVAL_TASKS:
            raise ConfigError(f"There is no task {task}. {suggest(task, EVAL_TASKS)}")
        for field in fields(self):
            given = getattr(self, field.name) != field.default
            if given and field.name not in (*_COMMON_OPTIONS, *EVAL_TASKS[task].options):
                owners = " and ".join(name for name, own in EVAL_TASKS.items() if field.name in own.options)
                raise ConfigError(f"--{field.name.replace('_', '-')} is for {owners}, not for {task}.")
        if self.limit is not None and self.limit < 1:
            raise ConfigError(f"limit is {self.limit}, but should be at least 1.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise ConfigError(f"--max-new-tokens is {self.max_new_tokens}, but should be at least 1.")
        if self.beams is not None and self.beams < 1:
            raise ConfigError(f"--beams is {self.beams}, but should be at least 1.")
        if self.mask_probability is not None and not 0 < self.mask_probability < 1:
            raise ConfigError(
                f"--mask-probability is {self.mask_probability}, but should be between 0 and 1."
            )
        if self.shots < 0 or (self.shots_from and not self.shots):
            raise ConfigError("Give --shots the number of worked examples to put before each row.")
        if self.window < 1 or self.window % 2 == 0 or self.hidden < 0:
            raise ConfigError("--window should be an odd number of frames, and --hidden at least 0.")
        if self.answers_from not in (None, 0, 1):
            raise ConfigError(f"--answers-from is {self.answers_from}, but answers count from 0 or from 1.")
        if self.scoring not in _SCORINGS:
            raise ConfigError(f"There is no scoring {self.scoring}. {suggest(self.scoring, _SCORINGS)}")

    @property
    def text(self) -> ColumnChoice:
        """The choice of the columns that hold the text."""
        return ColumnChoice(self.text_column, "--text-column")

    @property
    def audio(self) -> ColumnChoice:
        """The choice of the column that holds the recordings."""
        return choose_input_column(self.text_column, self.audio_column)

    @property
    def label(self) -> ColumnChoice:
        """The choice of the columns that hold the labels."""
        return ColumnChoice(self.label_column, "--label-column")

    @property
    def choices(self) -> ColumnChoice:
        """The choice of the columns that hold a question's answers to choose from."""
        return ColumnChoice(self.choice_column, "--choice-column")
