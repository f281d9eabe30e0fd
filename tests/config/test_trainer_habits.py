"""What a user of Trainer types first: its names for keys, and a model and data without their sections."""

import re

import pytest

import etude
from etude.config.other_trainers import read_equivalents
from etude.config.settings import FIELDS, build_config

import task_rows


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("learning_rate", "Use optim.lr."),
        ("train.learning_rate", "Use optim.lr."),
        ("gradient_accumulation_steps", "Use train.batch_size. It is the whole batch"),
        ("per_device_train_batch_size", "Use train.batch_size."),
        ("model.load_in_4bit", "Use model.quantize=nf4"),
        ("model.lora.r", "Use model.lora.rank"),
        ("max_steps", r"Use train\.steps\.$"),
        ("load_best_model_at_end", "always on"),
        ("push_to_hub", "etude export RUN hf://OWNER/NAME uploads a run"),
        ("num_generations", "objective.group_size"),
        ("eval.temperature", "Did you mean eval.samples.temperature"),
        ("train.lr", "Did you mean optim.lr"),
    ],
)
def test_another_trainers_name_gets_the_right_key(key, advice):
    with pytest.raises(etude.ConfigError, match=advice):
        build_config({key: 1})


def test_no_name_in_the_migration_guide_gets_a_guess():
    rows = [row for table in read_equivalents().values() for row in table]
    names = {name for row in rows for name in re.findall(r"`([a-z]\w*)", row.theirs)} - {*FIELDS, "optim"}
    assert len(names) > 100
    for name in names:
        with pytest.raises(etude.ConfigError, match="another trainer's name"):
            build_config({name: 1})


def test_a_flag_of_trainers_gets_the_same_advice(command):
    ended = command("train", "gpt", "--learning_rate", "1e-4")
    assert ended.returncode == 2
    assert "Use optim.lr" in ended.stderr


def test_a_model_and_data_need_no_section(base, command):
    file, quick = task_rows.file_of("classify"), {"train.steps": 2, "eval.every": 0}
    short = etude.train("classify", model=base(), data=str(file), quiet=True, **quick)
    long = etude.train("classify", model={"pretrained": base()}, data={"train": file}, quiet=True, **quick)
    assert (short.trained, long.trained, long.folder) == (True, False, short.folder)
    ended = command("train", "classify", f"model={base()}", f"data={file}", "train.steps=2", "eval.every=0")
    assert "already finished" in ended.stdout


@pytest.mark.parametrize(
    ("name", "pointer"),
    [("stanfordnlp/imdb", "stanfordnlp/imdb"), ("imdb", "OWNER/imdb"), ("imdb.csv", None)],
)
def test_the_name_of_a_data_set_on_the_hub_gets_a_pointer(name, pointer):
    with pytest.raises(etude.DataError, match="nothing found") as caught:
        etude.train("classify", data=name, quiet=True)
    assert f"hf://datasets/{pointer}/" in str(caught.value) if pointer else "hf://" not in str(caught.value)
