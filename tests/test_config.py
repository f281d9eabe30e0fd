from pathlib import Path

import pytest

import etude
from etude.config.keys import FIELDS, build_config
from etude.config.overrides import parse_overrides
from etude.config.recipes import load_recipe
from etude.config.schema import ModelConfig
from etude.workflows.shape import architecture_of

from support import train, write


def config_from(*words):
    return build_config(parse_overrides(words))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.stepz=5", "Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("model.seq_len=8", "Did you mean data.seq_len?"),
        ("optim=adamw", "optim is a section"),
        ("train.steps=0", "train.steps=0: should be greater than or equal to 1"),
        ("train.steps=2.5", "train.steps=2.5: should be a valid integer"),
        ("optim.lr=nan", "optim.lr=nan: should be a finite number"),
        ("optim.name=sgd", "'adamw'"),
        ("data.valid=1.5", "data.valid=1.5: should be a path, or a fraction"),
        ("data.train=", "should be a path"),
        ("data.train=[{path: a, wieght: 2}]", "wieght"),
        ("data.train=[{path: a, weight: -1}]", "weight: should be greater than 0"),
        ("my.txt", "Expected key=value"),
    ],
)
def test_mistakes_are_named(word, message):
    with pytest.raises(etude.ConfigError) as error:
        config_from(word)
    assert message in str(error.value)


def test_values_mean_what_was_typed():
    config = config_from(
        "out=007",
        "data.train=*.txt",
        "data.text_column=no",
        "optim.lr=1e-4",
        "train.tokens=2e6",
        "log.every=epoch",
        "data.valid=0.1",
        "data.test=[a.txt, {path: b.txt}]",
        "train.compile=true",
        "optim.betas=[0.8, 0.9]",
    )
    assert (Path(config.out).name, Path(config.data.train[0].path).name) == ("007", "*.txt")
    assert (config.data.text_column, config.optim.lr, config.train.tokens) == ("no", 1e-4, 2_000_000)
    assert (config.log.every, config.data.valid, config.train.compile) == ("epoch", 0.1, True)
    assert [Path(source.path).name for source in config.data.test] == ["a.txt", "b.txt"]
    assert config.optim.betas == (0.8, 0.9)


def test_recipes_extend_each_other():
    write("recipes/base.yaml", "extends: gpt2\ntrain: {steps: 5}\noptim:\n  lr: 1e-4\n")
    write("recipes/mine.yaml", "\ufeffextends: base.yaml\r\ntrain:\r\n  epochs: 2\r\nlog:\r\n")
    config = load_recipe("recipes/mine.yaml").config()
    assert (config.model.family, config.optim.lr) == ("gpt2", 1e-4)
    assert (config.train.steps, config.train.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: gtp", "Did you mean gpt?"),
        ("extends: mine.yaml", "extends itself"),
        ("train:\n  stesp: 3", "mine.yaml: Unknown key train.stesp"),
        ("seed: 1\ntrain: [", "mine.yaml, line 2"),
        ("seed: 1\nseed: 2", "line 2: not valid YAML: seed is given twice"),
        ("train: {steps: 3, epochs: 1}", "Give only one"),
        ("just words", "is not a recipe"),
    ],
)
def test_bad_recipe_files(text, message):
    with pytest.raises(etude.ConfigError, match=message.replace("?", r"\?")):
        load_recipe(write("mine.yaml", text))


@pytest.mark.parametrize("name", ["gpt", "gpt2", "finetune"])
def test_an_explained_recipe_is_the_same_recipe(name):
    text = etude.recipes(name)
    assert load_recipe(write("copy.yaml", text)).config() == load_recipe(name).config()
    assert all(field.description and field.description[:25] in text for field in FIELDS.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.heads": 5}, "model.hidden=32 should be a multiple of model.heads=5"),
        ({"model.kv_heads": 3}, "multiple of model.kv_heads=3"),
        ({"model.family": "gpt2", "model.kv_heads": 2}, "no grouped-query attention"),
        ({"model.family": "qwen"}, "Did you mean qwen"),
        ({"model.size": "huge"}, "model.size=huge"),
        ({"objective.name": "casual"}, "Did you mean causal"),
        (
            {"objective.name": "toy_objectives:TwoNetworks", "objective.spoting": 1},
            "objective.spotting_weight",
        ),
    ],
)
def test_impossible_settings_leave_nothing_behind(tiny, settings, message):
    with pytest.raises(etude.ConfigError, match=message):
        train(tiny | settings)
    assert not Path("runs").exists()


def test_sizes():
    for size in ("base", "124m"):
        gpt2 = architecture_of(ModelConfig(family="gpt2", size=size), 50257, 1024)
        assert (gpt2.layers, gpt2.hidden, gpt2.heads, gpt2.ffn) == (12, 768, 12, 3072)
    for size, count in (("5m", 5e6), ("350M", 350e6), ("1b", 1e9), ("7b", 7e9)):
        assert architecture_of(ModelConfig(size=size), 4096, None).parameter_count() == pytest.approx(
            count, rel=0.1
        )
