"""A key that would have no effect is refused."""

from pathlib import Path

import pytest

import etude

from support import train, write


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("gpt", "model.z_loss_weight", 10),
        ("gpt", "model.balance_weight", 1),
        ("gpt", "optim.power", 3),
        ("gpt", "optim.adapt_vectors", False),
        ("gpt", "train.rollback.patience", 9),
        ("gpt", "eval.samples.count", 2),
        ("gpt", "data.label_column", "label"),
        ("gpt", "data.documents", "line"),
        ("gpt", "data.long_recordings", "crop"),
        ("gpt2", "optim.momentum", 0.5),
        ("gpt2", "optim.adamw_lr_ratio", 0.5),
    ],
)
def test_it_is_named_before_anything_is_written(tiny, recipe, key, value):
    with pytest.raises(etude.ConfigError, match=f"{key}=.* would have no effect"):
        train(tiny | {key: value, "out": "run"}, recipe)
    assert not Path("run").exists()


def test_a_pretrained_model_has_its_own_family(trained, stories):
    settings = {"model.pretrained": trained().folder, "data.train": stories, "model.family": "gpt2"}
    with pytest.raises(etude.ConfigError, match=r"model\.family=gpt2 would have no effect"):
        train(settings, "finetune")


def test_a_branch_refuses_one_too(tiny):
    train(tiny | {"out": "parent", "train.steps": 2})
    with pytest.raises(etude.ConfigError, match=r"optim\.power=3\.0 would have no effect"):
        train({"train.branch_from": "parent", "train.steps": 4, "optim.power": 3})


def test_a_key_that_one_phase_uses_is_taken(tiny):
    phases = [{"share": 0.5}, {"share": 0.5, "optim.schedule": "polynomial"}]
    assert train(tiny | {"phases": phases, "optim.power": 3, "train.steps": 2}).status == "finished"


def test_a_copy_of_a_stored_config_starts_a_run_but_an_edit_to_it_is_checked(tiny):
    stored = train(tiny | {"train.steps": 1, "optim.name": "adamw"}).folder / "config.yaml"
    copy = write("copy.yaml", stored.read_bytes())
    assert train({"out": "again"}, copy).status == "finished"
    write(copy, stored.read_text(encoding="utf-8").replace("z_loss_weight: 0.001", "z_loss_weight: 10"))
    with pytest.raises(etude.ConfigError, match="would have no effect"):
        train({"out": "edited"}, copy)
