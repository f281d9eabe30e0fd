"""How a model was made: the part of its card that goes with it into every export.

Markdown in which users' text stays text.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from etude.config.recipes import Recipe, built_in_recipes, load_recipe
from etude.config.settings import DATA_KEYS, FREE_KEYS, Settings
from etude.config.yaml_io import to_yaml
from etude.errors import InputError
from etude.objectives.registry import BUILT_IN
from etude.reporting.redaction import PathShortener, hide_home, hide_secrets
from etude.reporting.wording import EARLY_ENDS
from etude.runs.checkpoint import Checkpoint
from etude.runs.record import RunRecord
from etude.runs.run_folder import RunFolder
from etude.training.metrics import prefix_keys
from etude.training.state import Progress
from etude.utils.files import MANIFEST, MODEL_CARD, RECORD_FILE, is_sealed, unseal
from etude.utils.formatting import format_number, shell_quote, to_one_line
from etude.utils.summary import Summary, Verdict
from etude.version import __version__


def to_code_span(text: str) -> str:
    """On one line, and between more backticks than it has in a row."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if re.search("^[` ]|[` ]$|^$", text) else ""
    return f"{fence}{space}{to_one_line(text)}{space}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def block(language: str, lines: Iterable[str]) -> str:
    """No line may begin with a user's text."""
    return "\n".join([f"```{language}", *lines, "```"])


def front_matter(metadata: Mapping[str, Any]) -> str:
    return f"---\n{to_yaml(metadata)}---"


_SCORES, _CHANGES = "Scores", "Changes since training"
_SPLITS = {"train": "training", "valid": "validation", "test": "test"}
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_IMMATERIAL = FREE_KEYS - {"callbacks", "eval.every"}  # those two have a say in which step is the model
_SOURCES = {
    "model.pretrained": "It started from the weights of",
    "train.branch_from": "It went on from the checkpoint",
    "objective.teacher": "Its teacher was",
    "objective.generator": "The generator started from",
}
_SAID_ELSEWHERE = ("objective.name", "objective.labels", *_SOURCES)
_KEY_SETTINGS = (
    *(
        "seed",
        "phases",
        "data.seq_len",
        "train.batch_size",
        "model.dropout",
        "model.freeze",
        "model.lora.rank",
    ),
    *("optim.name", "optim.lr", "optim.schedule", "optim.warmup", "optim.weight_decay"),
)


@dataclass(frozen=True)
class Provenance:
    sections: dict[str, str] = field(default_factory=dict)  # Markdown, by title
    base_model: str | None = None  # only one on the hub

    @classmethod
    def from_run(
        cls,
        record: RunRecord,
        summary: Summary,
        data: Mapping[str, Any],
        is_main: bool = True,
        versions: Mapping[str, Any] | None = None,
    ) -> "Provenance":
        """`data` is as `Data.describe` gives it. A network other than the main one has no scores."""
        material = {key: value for key, value in record.settings.items() if key not in _IMMATERIAL}
        settings = PathShortener().shorten_settings(hide_secrets(material))
        versions = versions or {"etude": __version__, "torch": torch.__version__}
        sections = {
            "Training": _training(settings, summary, is_main),
            "Data": _data(settings, data),
            _SCORES: _scores(settings, summary) if is_main else "",
            "Making it again": _remaking(record, settings, summary, versions),
        }
        return cls(
            {title: text for title, text in sections.items() if text},
            _on_hub(record.settings.get("model.pretrained")),
        )

    @classmethod
    def from_saved(cls, name: str) -> "Provenance":
        """Of a model's folder, a checkpoint or a hub name."""
        path = Path(name)
        if is_sealed(path / MODEL_CARD):
            return cls._of_card((path / MODEL_CARD).read_text(encoding="utf-8", errors="replace"))
        if (path / MANIFEST).is_file() and (path / RECORD_FILE).is_file():
            with suppress(InputError):  # its weights may be sound, though its run's files are not
                return cls._of_checkpoint(Checkpoint(path))
        source = PathShortener().of(str(path.absolute())) if path.exists() else name
        text = (
            f"These weights were exported from {to_code_span(source)}, which has no card as Etude writes it."
        )
        return cls({"Training": text}, None if path.exists() else _on_hub(name))

    def with_change(self, how: str, keeps_scores: bool = True) -> "Provenance":
        sections = {title: text for title, text in self.sections.items() if keeps_scores or title != _SCORES}
        sections[_CHANGES] = f"{sections.get(_CHANGES, '')}\n- {how}".lstrip()
        return replace(self, sections=sections)

    def cut_to(self, shape: object) -> "Provenance":
        how = f"Cut down to the sub-model {to_code_span(str(shape))}. The sections above are of the whole."
        return self.with_change(how, keeps_scores=False)

    @classmethod
    def _of_card(cls, text: str) -> "Provenance":
        """No line of a card begins with a user's text, so none can pass for a heading."""
        top, *sections = unseal(text).split("\n## ")
        base = re.search(rf"^base_model: '?({_HUB_NAME})'?$", top, re.MULTILINE)
        parts = (section.partition("\n") for section in sections)
        return cls({title: body.strip() for title, _, body in parts}, base[1] if base else None)

    @classmethod
    def _of_checkpoint(cls, checkpoint: Checkpoint) -> "Provenance":
        progress, record = checkpoint.value("progress", Progress), RunFolder(checkpoint.path).record()
        run = RunFolder(checkpoint.path.absolute().parent.parent)
        ending = run.summary() if run.exists and run.record() == record else None
        if ending and ending.best_step == progress.step and is_sealed(run.model / MODEL_CARD):
            return cls.from_saved(str(run.model))
        is_scored = progress.best_step == progress.step
        summary = Summary(
            "paused",
            progress.step,
            checkpoint.value("steps", int),
            tokens=progress.tokens,
            skipped_steps=progress.skipped_steps,
            metrics=prefix_keys("valid", progress.best_metrics) if is_scored else {},
            spreads=prefix_keys("valid", progress.best_spreads) if is_scored else {},
        )
        return cls.from_run(record, summary, {}, versions=checkpoint.value("environment", dict[str, Any]))


def _on_hub(model: Any) -> str | None:
    return model if isinstance(model, str) and re.fullmatch(_HUB_NAME, model, re.ASCII) else None


def _training(settings: Settings, summary: Summary, is_main: bool) -> str:
    unit = "frames" if settings.get("model.audio.features") else "tokens"
    steps = f"{summary.step:,}" + (f" of {summary.steps:,}" if summary.step < summary.steps else "")
    sentences = [
        f"Etude trained it with the {to_code_span(str(settings.get('objective.name')))} objective "
        f"for {steps} step{'s' * (summary.steps > 1)}, on {summary.tokens:,} {unit}."
    ]
    if not is_main:
        sentences.append("It was trained beside the run's main model.")
    sources = [
        f"{words} {to_code_span(str(settings[key]))}." for key, words in _SOURCES.items() if settings.get(key)
    ]
    # An objective of the user's own may take its weights from anywhere.
    sentences += sources or ["It started from random weights."] * (settings.get("objective.name") in BUILT_IN)
    if settings.get("train.branch_from"):
        sentences.append(f"Those steps and {unit} include the checkpoint's, which may have had other data.")
    if summary.reason in EARLY_ENDS:
        sentences.append(f"Training ended early, {EARLY_ENDS[summary.reason]}.")
    if summary.skipped_steps:
        sentences.append(f"{summary.skipped_steps:,} of the steps were not finite, and were skipped.")
    if summary.best_step not in (None, summary.step):
        sentences.append(f"These are the weights of step {summary.best_step:,}, the best on validation.")
    options = [key for key in settings if key.startswith("objective.") and key not in _SAID_ELSEWHERE]
    rows = [
        [to_code_span(key), to_code_span(_typed(settings[key]))]
        for key in (*_KEY_SETTINGS, *options)
        if settings.get(key) not in (None, [], {})
    ]
    return f"{' '.join(sentences)}\n\n{table(['Setting', 'Value'], rows)}"


def _data(settings: Settings, sizes: Mapping[str, Any]) -> str:
    sentences, rows = [], []
    for split, use in _SPLITS.items():
        given, found = settings.get(f"data.{split}"), sizes.get(split, {})
        if isinstance(given, str | list):
            entries = given if isinstance(given, list) else [given]
            sentences.append(f"The {use} data is {', '.join(map(_source, entries))}.")
        elif split == "train":
            sentences.append("The training data is the language reference that ships with Python.")
        elif found or given:
            sentences.append(f"The {use} data was held out of the training data.")
        for name, figures in found.items():
            size = [f"{round(n):,} {unit}" for unit, n in figures.items() if isinstance(n, int | float)]
            rows.append([use.capitalize(), to_code_span(hide_home(name)), ", ".join(size)])
    return " ".join(sentences) + (f"\n\n{table(['Use', 'Source', 'Size'], rows)}" if rows else "")


def _source(entry: Any) -> str:
    if not isinstance(entry, Mapping):
        return to_code_span(str(entry))
    weight = entry.get("weight")
    return to_code_span(str(entry.get("path"))) + (
        f" (weight {weight:g})" if isinstance(weight, int | float) else ""
    )


def _scores(settings: Settings, summary: Summary) -> str:
    columns: dict[str, dict[str, str]] = {}
    for key, value in summary.metrics.items():
        (split, _, name), spread = key.partition("/"), summary.spreads.get(key)
        name = "/".join(map(hide_home, name.split("/")))
        columns.setdefault(_SPLITS[split].capitalize(), {})[name] = format_number(
            value, spread.stderr if spread else None
        )
    if not columns:
        return ""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[to_code_span(name), *(column.get(name, "") for column in columns.values())] for name in names]
    notes = ["They were measured by the training run, before any export or rounding."]
    if summary.verdict and (dtype := summary.verdict.rounded_to):
        notes.append(
            f"They are of the weights in float32, which the run's `model/` has rounded to {dtype}. "
            "`etude export RUN DEST --dtype fp32` gives the weights that were scored."
        )
    notes += _comparisons(summary.verdict) if summary.verdict else []
    if summary.spreads:
        notes.append(
            "After ± is the standard error over held-out data, which leaves out the effect of the seed."
        )
    if "Validation" in columns and isinstance(batches := settings.get("eval.max_batches"), int):
        notes.append(f"Validation read at most {batches:,} batches of each source.")
    return f"{table(['Figure', *columns], rows)}\n\n{' '.join(notes)}"


def _comparisons(verdict: Verdict) -> list[str]:
    """A score says little to a reader who does not know what the run began with, or what a guess gets."""
    key = f"valid/{verdict.metric}"
    name, sentences = to_code_span(hide_home(verdict.metric)), []
    if key in verdict.start:
        when = f"At step {verdict.start_step:,}" if verdict.start_step else "Before training"
        sentences.append(f"{when}, the validation {name} was {format_number(verdict.start[key])}.")
    if key in verdict.baseline:
        sentences.append(f"A trivial baseline's validation {name} is {format_number(verdict.baseline[key])}.")
    return sentences


def _remaking(record: RunRecord, settings: Settings, summary: Summary, versions: Mapping[str, Any]) -> str:
    """The keys that were typed, and any that the recipe would set otherwise."""
    recipe = _built_in(record.recipe)
    keys = (*DATA_KEYS, *record.typed, "eval.every")
    given = {key: settings[key] for key in keys if settings.get(key) is not None}
    # The recipe is to choose the kind again, as in distill_causal, and the defaults that go with it.
    name = str(settings.get("objective.name"))
    chosen = settings | {"objective.name": name.partition("_")[0] if name in BUILT_IN else name}
    for key, default in recipe.defaults.items():
        if chosen.get(key, default) != default:
            given.setdefault(key, chosen[key])
    if summary.reason == "callback":
        given["callbacks"] = settings.get("callbacks")
    words = [shell_quote(f"{key}={_typed(value)}") for key, value in given.items()]
    command = " \\\n  ".join([f"etude train {recipe.name}", *words])
    return (
        f"It was made with Etude {to_code_span(str(versions.get('etude')))} and PyTorch "
        f"{to_code_span(str(versions.get('torch')))}. Files are named here without their folders.\n\n"
        + block("sh", [command])
    )


@cache
def _built_in(name: str | None) -> Recipe:
    """A YAML file that extends none has typed all that matters, so any will do."""
    return load_recipe(name if name and name in built_in_recipes() else "gpt")


def _typed(value: Any) -> str:
    """As it would be on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
