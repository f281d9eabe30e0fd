"""Defaults that follow from the text and the length of the run."""

import random
from pathlib import Path

import pytest
import yaml

import etude

import support
from support import write

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def settled(settings, recipe="gpt"):
    run = support.train(settings | {"train.stop_at": 1}, recipe)
    return yaml.safe_load((run.folder / "config.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("recipe", ["gpt", "bert"])
def test_a_large_alphabet_gets_room_in_the_vocabulary(tiny, recipe):
    characters = [chr(0x4E00 + index) for index in range(1000)] * 10
    random.Random(0).shuffle(characters)
    chinese = {"data.train": write("chinese.txt", "".join(characters)), "tokenizer.vocab_size": None}
    assert settled(tiny | chinese, recipe)["tokenizer"]["vocab_size"] == 512 + 1024
    assert settled(tiny | {"tokenizer.vocab_size": None}, recipe)["tokenizer"]["vocab_size"] == 512


def test_a_small_head_takes_smaller_steps_in_a_long_run_and_the_tables_do_not(tiny):
    short, long = (settled(tiny | {"train.steps": steps})["optim"] for steps in (20, 2000))
    assert short["adamw_lr_ratio"] == 0.4
    assert long["adamw_lr_ratio"] == pytest.approx(0.4 * (320 / 4096) ** 0.5, abs=0.001)
    assert long["adamw_lr_ratio"] * long["embedding_lr_ratio"] == pytest.approx(0.4 * 12, rel=0.01)
    chosen = settled(tiny | {"train.steps": 2000, "optim.adamw_lr_ratio": 0.4})
    assert chosen["optim"]["embedding_lr_ratio"] == 12


def test_repeated_text_gets_dropout_and_weight_decay(tiny):
    tiny = tiny | {"train.steps": None}
    few, many = (settled(tiny | {"train.epochs": epochs}) for epochs in (4, 5))
    assert (few["model"]["dropout"], few["optim"]["weight_decay"]) == (0, 0)
    assert (many["model"]["dropout"], many["optim"]["weight_decay"]) == (0.1, 0.1)
    assert 0 < settled(tiny | {"train.epochs": 5, "optim.lr": 5})["optim"]["weight_decay"] < 0.01
    assert settled(tiny | {"train.epochs": 5, "optim.weight_decay": 0})["optim"]["weight_decay"] == 0


@pytest.mark.parametrize("name", ["fast", "best"])
def test_the_benchmarks_recipes_take_their_data_from_the_command(stories, name):
    data = {"train": stories, "test": 0.1}
    run = etude.train(BENCHMARKS / f"shakespeare-{name}.yaml", data=data, train={"steps": 4}, quiet=True)
    assert 0 < run.metrics["test/bits_per_byte"] < 8
