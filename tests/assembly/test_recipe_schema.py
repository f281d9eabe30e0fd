import json

import pytest
import yaml
from jsonschema import Draft7Validator
from pydantic import ValidationError

from etude.assembly.recipe_schema import key_schemas, option_schemas, recipe_schema
from etude.config.recipes import load_recipe
from etude.config.schema import Config
from etude.objectives.registry import find_objective

from support import ROOT, write


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(recipe_schema())


def test_the_command_prints_a_valid_schema(command, validator):
    schema = json.loads(command("recipes", "--schema").stdout)
    Draft7Validator.check_schema(schema)
    assert schema == validator.schema
    assert schema["definitions"]["optim.clip"]["default"] == 1
    assert schema["definitions"]["optim.lr"]["description"].startswith("The peak learning rate.")
    assert command("recipes", "gpt", "--schema").returncode == 2


def test_it_accepts_the_recipes_and_a_runs_config(validator, trained):
    files = [*ROOT.glob("src/etude/recipes/*.yaml"), *ROOT.glob("benchmarks/*.yaml")]
    assert len(files) > 17
    for path in (*files, trained().folder / "config.yaml"):
        validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "log:",
        "{optim.lr: 1e-4, model: {lora.rank: 4, size: 124m}, model.audio: {bands: 40}, train.tokens: 6e8}",
        "data: {train: [a.txt, {path: b/, weight: 2}], valid: 0.1, test: held-out.txt, label_column: 0}",
        "{log.trackers: wandb, callbacks: ['a.py:A', {name: 'b.py:B', anything: 1}]}",
        "{extends: bert, objective: {pairs: next_sentence}}",
        "{extends: gpt, objective.name: masked, objective.pairs: next_sentence}",
        "{extends: distill, objective: {teacher: runs/first, mask_unit: word}}",
        "{extends: cloze, objective: {label_words: [bad, good]}}",
        "{extends: base.yaml, objective: {generator_width: 0.5}}",
        "{objective: {name: 'mine.py:Mine', anything: 1}, objective.more: 2}",
        "{extends: electra, phases: [{share: 0.5, objective.temperature: 2}, {train.steps: 9}]}",
        "{extends: electra, phases: [{share: 1, objective: {temperature: 2}, optim: {lr: 0.1}}]}",
    ],
)
def test_it_accepts_the_forms_that_the_loader_does(validator, text):
    write("base.yaml", "extends: electra")
    load_recipe(write("mine.yaml", text)).config()
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "[gpt]",
        "extends: gtp",
        "trian: {steps: 5}",
        "train: {stesp: 5}",
        "train.stesp: 5",
        "model: {lora: {rnak: 4}}",
        "train: 5",
        "train: {steps: many}",
        "model: {size: huge}",
        "data: {valid: 1.5}",
        "data: {train: [{path: a, wieght: 2}]}",
        "objective: {name: casual}",
        "objective: {pairs: none}",
        "{extends: gpt, objective.pairs: none}",
        "{extends: bert, objective: {pairs: both}}",
        "{extends: bert, objective.pairs: both}",
        "{extends: bert, objective: {name: causal, pairs: none}}",
        "{objective.name: electra, objective: {temperatur: 2}}",
        "phases: [{share: 1, model.layers: 2}]",
        "phases: [{share: 2}]",
        "{extends: electra, phases: [{share: 1, objective.temperatur: 2}]}",
    ],
)
def test_it_rejects_mistakes(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


NUMBERS = (-1, 0.5, 1.5, 2, 300, 5000, [2, 3])
OTHERS = (None, "some/path", "epoch", ["a", "b"], [], {"a": "b"})
CHECKED_AFTER_LOADING = ("data.encoding", "model.size", "objective.name", "objective.label_words")


def loads(section, key, value):
    *outer, name = key.removeprefix("objective.").split(".")
    for part in outer:
        section = section.model_fields[part].annotation
    try:
        section(**{name: value})
    except ValidationError:
        return False
    return True


@pytest.mark.parametrize(
    "owner", ["", "electra", "glm", "cloze", "supernet", "debias", "tera", "classify_audio"]
)
def test_each_key_takes_the_values_that_the_loader_takes(owner):
    """But for a number in the place of a path or a name, which only the loader takes for text."""
    section = find_objective(owner).Options if owner else Config
    for key, schema in (option_schemas(owner) if owner else key_schemas()).items():
        valid = Draft7Validator(schema).is_valid
        if key not in CHECKED_AFTER_LOADING:
            for value in OTHERS + NUMBERS * (not valid("some/path") and not valid(["a", "b"])):
                assert valid(value) == loads(section, key, value), (key, value)
