"""The test matrix under each layout, on real processes."""

import pytest

from cases import (
    CASES,
    COMMON,
    DROPOUT,
    ONE_GRADIENT,
    QUICK_CASES,
    assert_same_figures,
    gradients,
    refuses,
    runnable,
)
from support import assert_same_bytes, series, train, train_together, worst_relative_error

SHARD, EXPERTS = {"parallel.shard": True}, {"model.experts": 4}
TENSOR, EXPERT = {"parallel.tensor": 2}, EXPERTS | {"parallel.expert": 2}
LAYOUTS = {
    "replicas": (2, {}),
    "shards": (2, SHARD),
    "tensor": (2, TENSOR),
    "expert": (2, EXPERT),
    "shards-tensor": (4, SHARD | TENSOR),
    "3-replicas": (3, {}),
    "3-shards": (3, SHARD),
    "3-tensor": (3, {"parallel.tensor": 3, "model.hidden": 48, "model.heads": 6, "model.ffn": 50}),
    "3-expert": (3, {"parallel.expert": 3, "model.experts": 3}),
    "offload": (2, SHARD | {"parallel.offload": True}),
    "replicas-tensor": (4, TENSOR),
    "replicas-expert": (4, EXPERT),
    "shards-expert": (4, SHARD | EXPERT | {"model.experts": 2}),
    "tensor-expert": (4, TENSOR | EXPERT),
    "shards-tensor-expert": (8, SHARD | TENSOR | EXPERT | {"model.experts": 6}),
}
AWKWARD_CASES = ["TwoNetworks", "SeveralPasses", "electra", "xl", "cloze", "experts"]
QUICK = {"shards": QUICK_CASES, "tensor": [*AWKWARD_CASES, "distill_causal", "lora", "tera"]}
QUICK |= dict.fromkeys(["replicas", "expert"], AWKWARD_CASES)
# Nothing divides the vocabulary or the batch, and one process runs filler.
AWKWARD = {"tokenizer.vocab_size": 311, "train.batch_size": 7, "train.micro_batch_size": 3, "eval.every": 3}
OPTIMIZERS = ("adamw", "muon", "lamb")


class Trial:
    """Runs that wait to be trained together under one layout."""

    def __init__(self, layout, tiny):
        self.processes, self.layout = LAYOUTS[layout]
        self.settings, self.runs = tiny | COMMON | AWKWARD | self.layout, []

    def add(self, case, name, changes):
        recipe, own = CASES[case]
        self.runs.append(
            (recipe, runnable(self.settings | own | self.layout | changes | {"out": f"{case}-{name}"}))
        )
        return f"{case}-{name}"

    def train(self):
        train_together(self.processes, self.runs)

    def alone(self, out):
        recipe, settings = next(run for run in self.runs if run[1]["out"] == out)
        whole = {key: value for key, value in settings.items() if not key.startswith("parallel.")}
        return train(whole | {"out": f"{out}-alone", "train.micro_batch_size": None}, recipe)


@pytest.mark.parametrize(
    ("layout", "cases"),
    [
        *(pytest.param(layout, cases, id=f"{layout}-quick") for layout, cases in QUICK.items()),
        *(pytest.param(layout, CASES, id=layout, marks=pytest.mark.slow) for layout in LAYOUTS),
    ],
)
def test_gradients_equal_one_process(layout, cases, tiny):
    trial = Trial(layout, tiny)
    runs = [trial.add(case, "gradient", ONE_GRADIENT) for case in cases if not refuses(case, trial.settings)]
    trial.train()
    for run in runs:
        alone = trial.alone(run)
        assert worst_relative_error(gradients(run), gradients(alone)) < 1e-5, run
        assert_same_figures(run, alone, 1e-5)
        for model in alone.folder.glob("*/model.safetensors"):  # at a rate of zero, the starting weights
            assert model.read_bytes() == (alone.folder.with_name(run) / model.relative_to(alone)).read_bytes()


def follows_and_resumes(trial, cases):
    """Twenty steps with each optimizer; and with dropout and recomputation, a pause."""
    cases = {case: optimizers for case, optimizers in cases.items() if not refuses(case, trial.settings)}
    twenty = [
        trial.add(case, name, {"train.steps": 20, "optim.name": name, "optim.clip": 0.5, "eval.every": 10})
        for case, optimizers in cases.items()
        for name in optimizers
    ]
    recomputed = DROPOUT | {"train.activation_checkpointing": True, "train.steps": 5}
    for case in cases:
        trial.add(case, "whole", DROPOUT | {"train.steps": 5})
        trial.add(case, "paused", recomputed | {"train.stop_at": 2})
        trial.add(case, "paused", recomputed)
    trial.train()
    for run in twenty:
        alone = trial.alone(run)
        for key in ("train/loss", "valid/loss", "test/loss"):
            assert series(run, key) == pytest.approx(series(alone, key), abs=1e-4, rel=0), run
    for case in cases:
        assert_same_bytes(f"{case}-paused", f"{case}-whole")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_objective_follows_one_process_and_resumes(layout, tiny):
    main = dict.fromkeys(["causal", "masked", "electra"], OPTIMIZERS)
    follows_and_resumes(Trial(layout, tiny), dict.fromkeys(CASES, ("adamw",)) | main)


@pytest.mark.parametrize("layout", ["shards-tensor", "3-expert"])
def test_a_language_model_follows_one_process_and_resumes(layout, tiny):
    follows_and_resumes(Trial(layout, tiny), {"causal": ("muon", "lamb")})
