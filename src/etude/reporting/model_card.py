"""The model card: the README.md in a model's folder. Its text is in `templates/`.

What the folder holds is read by `ModelFolder`. How the model was made and under which licence, its
`Provenance`, goes with it from export to export. No clock is read, so the same run always has the same card.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from etude.config.fields import split_revision
from etude.config.recipes import built_in_recipes, load_recipe
from etude.config.settings import DATA_KEYS, FREE_KEYS, Settings
from etude.config.yaml_io import to_yaml
from etude.errors import InputError
from etude.hf.convert import export_config
from etude.hf.download import find_file
from etude.hf.gguf import MODEL_FILE as GGUF_FILE
from etude.hf.gguf.modelfile import MODELFILE
from etude.hf.inheritance import inherited_license
from etude.hf.model_license import License, find_license, read_license
from etude.hf.peft.export_adapter import LORA_FOLDER
from etude.objectives.base import Objective
from etude.objectives.registry import BUILT_IN
from etude.reporting.model_folder import ModelFolder
from etude.reporting.redaction import PathShortener, hide_home, hide_secrets
from etude.reporting.wording import EARLY_ENDS
from etude.runs.checkpoint import Checkpoint
from etude.runs.record import RunRecord
from etude.runs.run_folder import RunFolder
from etude.training.metrics import prefix_keys
from etude.training.state import Progress
from etude.utils import files
from etude.utils.formatting import format_count, format_number, shell_quote, to_one_line
from etude.utils.metrics import without_tasks
from etude.utils.summary import Summary
from etude.version import __version__

_SOURCE_CARD = "README.source.md"  # the user's own card of the model that an export was made from
_SCORES, _CHANGES = "Scores", "Changes since training"  # titles of sections
_THIS_FOLDER = 'folder = "."  # the path to this folder'  # the line by which an example finds its model
_GGUF_COMMANDS = "# In this folder:"
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_IMMATERIAL_KEYS = FREE_KEYS - {"callbacks", "eval.every"}  # those two have a say in which step is the model


def write_run_card(
    folder: Path, run: RunFolder, name: str, objective: Objective[Any, Any], summary: Summary
) -> None:
    """Add a card to `folder`, which is about to become the run's export called `name`."""
    if (folder / files.MODEL_CARD).exists():  # a user's objective has written its own
        return
    corpus, network = objective.setup.corpus, objective.networks()["model"]
    provenance = Provenance.from_run(run.record(), summary, corpus.describe(), name in ("model", LORA_FOLDER))
    write_card(folder, provenance, export_config(network) if name == LORA_FOLDER else None)
    keep_users_card(run.path / name, folder)


def write_card(folder: Path, provenance: "Provenance", merged: Mapping[str, Any] | None = None) -> None:
    """Write a folder's card, after its other files. A LoRA adapter comes with the `merged` model's config."""
    try:
        model = ModelFolder(folder, merged)
    except InputError:  # a user's objective may export anything
        model = None
    metadata = {
        "library_name": model and model.library,
        "pipeline_tag": model and model.pipeline,
        "base_model": provenance.base_model,
        **provenance.license,
        "language": model and model.language and [model.language.code],
        "tags": ["etude", *(model.tags if model else ())],
    }
    text = _render(
        "model_card",
        metadata=to_yaml({key: value for key, value in metadata.items() if value}),
        model=model,
        source_card=_SOURCE_CARD if (folder / _SOURCE_CARD).is_file() else None,
        sections=provenance.sections,
        license=provenance.license,
        this_folder=Markup(_THIS_FOLDER),
        gguf_commands=Markup(_GGUF_COMMANDS),
    )
    files.write_files(folder, {files.MODEL_CARD: files.seal(text)})


def point_card_at_hub(folder: Path, repository: str) -> None:
    """Make the example in an export's card load the hub's repository of this name, in place of its folder."""
    text = files.unseal((folder / files.MODEL_CARD).read_text(encoding="utf-8"))
    opening = f'folder = "{repository}"  # on the Hugging Face hub'
    if re.search(r'Path\(folder, |f"\{folder\}/', text):  # the example opens a file by its path
        opening = "from huggingface_hub import snapshot_download\n\n"
        opening += f'folder = snapshot_download("{repository}")'
        text = text.replace(f"\n\n{_THIS_FOLDER}\n", f"\n{_THIS_FOLDER}\n")  # one block of imports
    text = text.replace(f"\n{_THIS_FOLDER}\n", f"\n{opening}\n")
    wanted = " ".join(name for name in (GGUF_FILE, MODELFILE) if (folder / name).is_file())
    text = text.replace(f"\n{_GGUF_COMMANDS}\n", f"\nhf download {repository} {wanted} --local-dir .\n")
    files.write_files(folder, {files.MODEL_CARD: files.seal(text)})


def copy_users_card(source: Path, folder: Path) -> None:
    """Copy a user's card beside an export's own. It may say more, but need not fit the export."""
    for path in (source / files.MODEL_CARD, source / _SOURCE_CARD):
        if path.is_file() and not files.is_sealed(path):
            (folder / _SOURCE_CARD).write_bytes(path.read_bytes())
            return


def keep_users_card(replaced: Path, folder: Path) -> None:
    """Move an edited card out of `replaced`, before `folder` takes its place and would overwrite the card."""
    if (replaced / files.MODEL_CARD).exists() and not files.is_sealed(replaced / files.MODEL_CARD):
        files.remove_own(replaced, lambda name: name != files.MODEL_CARD and (folder / name).exists())


@dataclass(frozen=True)
class Provenance:
    """How a model was made: the sections of its card that go with it into every export."""

    sections: dict[str, str] = field(default_factory=dict)  # Markdown, by title
    base_model: str | None = None  # only one on the hub
    license: License = field(default_factory=dict)  # that of the model which it was made from

    @classmethod
    def from_run(
        cls,
        record: RunRecord,
        summary: Summary,
        sizes: Mapping[str, Any],
        is_main: bool = True,
        versions: Mapping[str, Any] | None = None,
    ) -> "Provenance":
        """Describe a run, with its data's `sizes` by split and source. Only its main network has scores."""
        material = {key: value for key, value in record.settings.items() if key not in _IMMATERIAL_KEYS}
        settings = PathShortener().shorten_settings(hide_secrets(material))
        scores: dict[str, dict[str, str]] = defaultdict(dict)  # by metric, then by split
        summary = replace(
            summary, metrics=without_tasks(summary.metrics), spreads=without_tasks(summary.spreads)
        )
        for key, value in summary.metrics.items():
            split, *name = key.split("/")
            stderr = summary.spreads[key].stderr if key in summary.spreads else None
            scores["/".join(map(hide_home, name))][split] = format_number(value, stderr)
        text = _render(
            "provenance",
            settings=settings,
            summary=summary,
            sizes=sizes,
            is_main=is_main,
            is_built_in=settings.get("objective.name") in BUILT_IN,
            early_end=EARLY_ENDS.get(summary.reason or ""),
            scores=scores,
            scored_splits=dict.fromkeys(key.partition("/")[0] for key in summary.metrics),
            versions=versions or {"etude": __version__, "torch": torch.__version__},
            command=_command_to_reproduce(record, settings, summary),
        )
        base = record.settings.get("model.pretrained")
        terms = inherited_license(record.saved_configs.get(base or "") or {})
        return cls(_parse_sections(f"\n{text}"), _to_hub_name(base), terms)

    @classmethod
    def from_saved(cls, name: str) -> "Provenance":
        """Read what is known of a model's folder, a checkpoint or a hub name."""
        path = Path(name)
        if files.is_sealed(path / files.MODEL_CARD):
            card = files.unseal((path / files.MODEL_CARD).read_text(encoding="utf-8", errors="replace"))
            base = re.search(rf"^base_model: '?({_HUB_NAME})'?$", card.partition("\n## ")[0], re.MULTILINE)
            return cls(
                _parse_sections(card), base[1] if base else None, read_license(path / files.MODEL_CARD)
            )
        if (path / files.MANIFEST).is_file() and (path / files.RECORD_FILE).is_file():
            with suppress(InputError):  # its weights may be sound, though its run's files are not
                return cls._from_checkpoint(Checkpoint(path))
        source = to_code_span(PathShortener().shorten(str(path.absolute())) if path.exists() else name)
        text = f"These weights were exported from {source}, which has no card as Etude writes it."
        base_model = None if path.exists() else _to_hub_name(name)
        terms = find_license(partial(find_file, name)) if base_model or path.is_dir() else {}
        return cls({"Training": text}, base_model, terms)

    def with_change(self, how: str, keeps_scores: bool = True) -> "Provenance":
        """Return a copy that lists one more change since training, given in Markdown."""
        sections = {title: text for title, text in self.sections.items() if keeps_scores or title != _SCORES}
        sections[_CHANGES] = f"{sections.get(_CHANGES, '')}\n- {how}".lstrip()
        return replace(self, sections=sections)

    def cut_to(self, shape: object) -> "Provenance":
        """Return a copy for the sub-model of this shape, to which the scores do not apply."""
        how = f"Cut down to the sub-model {to_code_span(shape)}. The sections above are of the whole."
        return self.with_change(how, keeps_scores=False)

    @classmethod
    def _from_checkpoint(cls, checkpoint: Checkpoint) -> "Provenance":
        progress, record = checkpoint.value("progress", Progress), RunFolder(checkpoint.path).record()
        run = RunFolder(checkpoint.path.absolute().parent.parent)
        ending = run.summary() if run.exists and run.record() == record else None
        if ending and ending.best_step == progress.step and files.is_sealed(run.model / files.MODEL_CARD):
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


def _parse_sections(card: str) -> dict[str, str]:
    """Split a card by its headings. No line begins with a user's text, so none can pass for one."""
    parts = (section.partition("\n") for section in card.split("\n## ")[1:])
    return {title: body.strip() for title, _, body in parts}


def _to_hub_name(model: Any) -> str | None:
    name = split_revision(model)[0] if isinstance(model, str) else ""
    return name if re.fullmatch(_HUB_NAME, name, re.ASCII) else None


def _command_to_reproduce(record: RunRecord, settings: Settings, summary: Summary) -> str:
    """Return `etude train` with the keys that were typed, and any that the recipe would set otherwise."""
    # A YAML file that extends no recipe has typed all that matters, so any recipe will do.
    recipe = load_recipe(record.recipe if record.recipe and record.recipe in built_in_recipes() else "gpt")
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
    words = [shell_quote(f"{key}={_as_typed(value)}") for key, value in given.items()]
    return " \\\n  ".join([f"etude train {recipe.name}", *words])


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def to_code_span(value: object) -> str:
    """Return Markdown that shows the value as text: on one line, in more backticks than it has in a row."""
    text = str(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if re.search("^[` ]|[` ]$|^$", text) else ""
    return f"{fence}{space}{to_one_line(text)}{space}{fence}"


def to_table_cell(value: object) -> str:
    """Return a code span that stays within one cell of a Markdown table."""
    return to_code_span(value).replace("|", "\\|")


def _render(template: str, **values: Any) -> str:
    text = _environment().get_template(f"{template}.md.jinja").render(values)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def _escape(value: Any) -> Markup:
    """Escape a template's value. All pass through here, so a user's text can never become Markdown."""
    if isinstance(value, Markup):
        return value
    return Markup(f"{value:,}" if isinstance(value, int) else to_code_span(value))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,  # so that macros give `Markup`. `_escape` leaves nothing to escape as HTML.
        finalize=_escape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "code": lambda value: Markup(to_code_span(value)),
        "cell": lambda value: Markup(to_table_cell(value)),
        "paragraph": lambda text: Markup(re.sub(r"\n+", " ", text.strip()) + "\n"),
        "as_typed": _as_typed,
        "counted": format_count,
        "hide_home": hide_home,
        "number": format_number,
        "python": lambda value: Markup(repr(value)),  # on one line, which cannot end a block of code
        "shell": lambda text: Markup(shell_quote(f" {text}" if text.startswith("-") else text)),
    }
    return environment
