"""The pages that name keys and flags, against the code that has them."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from etude.config.other_trainers import read_equivalents
from etude.config.recipes import parse_overrides
from etude.config.settings import FIELDS, build_config, build_options, list_fields
from etude.objectives.registry import BUILT_IN, find_objective
from tools.generate import REFERENCE_FILE, generated

MIGRATING = (Path(__file__).parents[1] / "docs/guides/migrating.md").read_text(encoding="utf-8")
OPTIONS = {name: dict(list_fields(find_objective(name).Options, "objective.")) for name in BUILT_IN}


def test_the_generated_files_are_fresh():
    for path, text in generated().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale. Run `make docs`."


@pytest.mark.parametrize("keys", [FIELDS, *OPTIONS.values()], ids=["keys", *OPTIONS])
def test_every_key_has_a_description_and_a_row(keys):
    reference = REFERENCE_FILE.read_text(encoding="utf-8")
    for key, field in keys.items():
        assert (field.description or "").endswith("."), key
        assert f"\n| `{key}` | " in reference


def rows_in(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| `")]


def test_the_keys_in_the_migration_tables_exist_and_take_those_values():
    in_prose = re.findall(r"`((?:[a-z]+\.)+\w+(?:=[^`]+)?)`", MIGRATING)
    sections = {key.partition(".")[0] for key in FIELDS}
    words = {word for word in in_prose if word.partition(".")[0] in sections}
    words |= {word for row in rows_in(MIGRATING) for word in re.findall(r"`([^` ]+)`", row[1])}
    assert len(words) > 80
    for word in words:
        key, equals, _ = word.partition("=")
        owners = [name for name, keys in OPTIONS.items() if key in FIELDS or key in keys]
        assert owners, key
        if equals:
            owner = "dpo" if key == "objective.loss" else owners[0]  # several have a key of that name
            build_options(find_objective(owner).Options, build_config(parse_overrides([word])))


def test_the_trainer_flags_are_real():
    from transformers import TrainingArguments

    flags = {flag for row in read_equivalents()["Trainer"] for flag in re.findall(r"`(\w+)", row.theirs)}
    assert len(flags) > 40
    assert flags - {field.name for field in fields(TrainingArguments)} == set()
