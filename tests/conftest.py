import os

# Two test processes share two cores. Tests of threading ask for more with train.threads.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

import support

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ETUDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    """JSON Lines of short documents of unequal length."""
    return support.write_rows(tmp_path_factory.mktemp("data") / "stories.jsonl", support.stories(120))


@pytest.fixture
def tiny(stories):
    """Settings for a run that takes a fraction of a second."""
    return support.tiny_settings(stories)


@pytest.fixture(scope="session")
def trained(stories, private_cache, tmp_path_factory):
    """A finished run of each recipe, trained far enough to have opinions. Tests must not change it."""
    runs = {}

    def run(recipe="gpt"):
        if recipe not in runs:
            longer = {"train.steps": 80, "data.seq_len": 48, "out": tmp_path_factory.mktemp("run") / recipe}
            grouped = {"model.kv_heads": 2} if recipe == "gpt" else {"optim.lr": 0.01}
            runs[recipe] = support.train(support.tiny_settings(stories) | longer | grouped, recipe)
        return runs[recipe]

    return run
