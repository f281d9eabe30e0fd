"""An objective in a file of the user's, and the test matrix as they would use it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import etude
from etude.config import user_code
from etude.extend import Callback, Causal
from etude.testing.matrix import OneProcess
from etude.testing.tiny import COMMON, Case, train_quietly

from cases import EXAMPLES
from support import assert_same_bytes, series, train, write

NAME = "mine.py:LookAhead"
TELLS = "\nopen('ran', 'w').close()\n"


def as_a_new_process():
    user_code._allowed.clear()
    for name in [name for name in sys.modules if name.startswith("_etude_")]:
        del sys.modules[name]
    Path("ran").unlink(missing_ok=True)


@pytest.fixture
def own(tiny):
    write("mine.py", (EXAMPLES / "look_ahead.py").read_text(encoding="utf-8") + TELLS)
    return tiny | {"objective.name": NAME, "out": "run"}


def test_its_terms_are_weighed_and_logged(own):
    result = train(own | {"objective.ahead_weight": 2})
    next_, ahead = (series(result, f"train/{name}_loss") for name in ("next", "ahead"))
    assert series(result, "train/loss") == pytest.approx({at: next_[at] + 2 * ahead[at] for at in next_})


def test_its_next_token_loss_is_the_language_model_s(own, tiny):
    alone = train(own | {"objective.ahead_weight": 0, "train.steps": 1})
    assert series(alone, "train/next_loss") == pytest.approx(
        series(train(tiny | {"train.steps": 1}), "train/loss")
    )


def test_its_model_needs_none_of_its_code(own):
    finished, paused = train(own), train(own | {"out": "paused", "train.stop_at": 2})
    as_a_new_process()
    for run in (finished, paused):
        assert isinstance(etude.generate(run, "The", max_new_tokens=3, quiet=True), str)
    assert not Path("ran").exists()


def test_a_stored_name_runs_no_file_unless_the_command_gives_it(own):
    train(own)
    as_a_new_process()
    branch = {"train.branch_from": "run", "train.steps": 10}
    for settings in (branch, {key: value for key, value in own.items() if key != "objective.name"}):
        with pytest.raises(etude.ConfigError, match=r"give objective\.name=.*mine\.py:LookAhead"):
            train(settings)
    assert not Path("ran").exists()
    assert train(branch | {"objective.name": NAME}).step == 10


def test_a_project_may_move_and_its_file_be_edited(own, monkeypatch):
    whole = train(own | {"out": "whole"})
    Path("before").mkdir()
    shutil.copy("mine.py", "before")
    monkeypatch.chdir("before")
    del own["out"]
    paused = train(own | {"train.stop_at": 3})
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("before").rename("after"))
    write("mine.py", "# A remark.\n" + Path("mine.py").read_text(encoding="utf-8"))
    as_a_new_process()
    resumed = train(own)
    assert resumed.folder.name == paused.folder.name
    assert_same_bytes(resumed, whole)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class LookAhead(:", r"mine\.py.*line 1"),
        ("import absent_module", "absent_module"),
        ("class LookAhead: ...", "not a subclass of Objective"),
        (
            "from etude.extend import Objective\nclass LookAhead(Objective): ...",
            "yet to define collate, forward",
        ),
        ("import etude\netude.train()", "trains when it is imported"),
    ],
)
def test_a_faulty_file_is_named(own, source, message):
    write("mine.py", source)
    with pytest.raises(etude.ConfigError, match=message):
        train(own)
    assert not Path("run").exists()


class Forgetful(Causal):
    """It counts its steps where no checkpoint looks."""

    calls = 0

    def forward(self, batch, carried):
        self.calls += self.training
        output = super().forward(batch, carried)
        return output._replace(terms={name: term * (1 + self.calls) for name, term in output.terms.items()})


class Averaging(Causal):
    """Its loss is no sum over examples."""

    def forward(self, batch, carried):
        output = super().forward(batch, carried)
        return output._replace(terms={name: torch.sqrt(term) for name, term in output.terms.items()})


class Counting(Callback):
    steps: int = 0

    def after_step(self, run, metrics):
        vars(self)["steps"] += 1
        run.log(steps=self.steps)


@pytest.mark.parametrize(
    ("settings", "test"),
    [
        ({"objective.name": Forgetful}, OneProcess.test_resumed_equals_uninterrupted),
        ({"objective.name": Averaging}, OneProcess.test_accumulated_equals_whole_batch),
        ({"callbacks": Counting}, OneProcess.test_resumed_equals_uninterrupted),
    ],
    ids=["state outside the checkpoint", "no sum", "a callback's state in an attribute"],
)
def test_the_matrix_finds_a_fault(tiny, settings, test):
    case = Case("faulty", "gpt", tiny | COMMON, settings, dict)

    def run(name, changes=()):
        return train_quietly("gpt", case.settings(Path(name), dict(changes)), publish=False)

    with pytest.raises(AssertionError):
        test(OneProcess(), run)


@pytest.mark.slow
def test_the_examples_pass_the_matrix_outside_the_project():
    shutil.copytree(EXAMPLES, "mine")
    ended = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="mine", capture_output=True, text=True)
    assert ended.returncode == 0 and "11 passed" in ended.stdout, ended.stdout
