"""A model that could not be loaded again is refused before it is trained."""

from pathlib import Path

import pytest

import etude

from support import train


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("gpt", {"model.layers": 5000}, "model.layers should be less than or equal to 4096, but is 5000"),
        ("gpt", {"model.experts": 2**17}, "model.experts should be less"),
        ("xl", {"model.memory": 2**18}, "model.memory should be less"),
        (
            "xl",
            {"model.max_positions": 2**18, "model.memory": 0},
            "model.max_positions, or else data.seq_len",
        ),
    ],
)
def test_a_new_model_past_the_limits(tiny, recipe, settings, message):
    with pytest.raises(etude.ConfigError, match=message):
        train(tiny | settings | {"out": "run"}, recipe)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_pretrained_model_taken_past_the_limits(trained, stories):
    settings = {"model.pretrained": trained().folder, "data.train": stories, "model.experts": 2**17}
    with pytest.raises(etude.ConfigError, match=r"model\.experts should be less"):
        train(settings, "finetune")
