"""What the registries say of each task is true."""

from dataclasses import fields

import pytest

from etude.evaluation.registry import EVAL_TASKS, EvalOptions
from etude.hf.task_config import read_task_config
from etude.tasks.registry import TASKS


# A reward model has the class of a classifier, and only its config tells them apart.
@pytest.mark.parametrize("kind", [kind for kind in TASKS if kind != "reward"])
def test_a_stock_class_is_read_as_its_task(kind):
    assert read_task_config({"architectures": [f"Bert{TASKS[kind].stock_class}"]}).kind == kind


@pytest.mark.parametrize("name", EVAL_TASKS)
def test_an_eval_task_names_its_function_and_real_options(name):
    assert EVAL_TASKS[name].load().__name__ == f"evaluate_{name}"
    assert set(EVAL_TASKS[name].options) <= {field.name for field in fields(EvalOptions)}
