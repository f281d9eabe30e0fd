"""The test matrix under each layout, on real processes."""

import pytest

from etude.testing.layouts import LAYOUTS, Trial

from cases import AWKWARD_CASES, CASES, case_named, refuses

QUICK = {
    "replicas": [*AWKWARD_CASES, "examples"],
    "shards": [*AWKWARD_CASES, "TwoNetworks", "cloze", "distill_causal", "supernet", "debias", "lora"],
    "tensor": [*AWKWARD_CASES, "lora", "tera"],
    "expert": ["SeveralPasses", "electra"],
}
OPTIMIZERS = ("adamw", "muon", "lamb")


def cases_under(layout, names, tiny):
    return [case_named(name, tiny) for name in names if not refuses(name, LAYOUTS[layout][1])]


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        *(pytest.param(layout, names, id=f"{layout}-quick") for layout, names in QUICK.items()),
        *(pytest.param(layout, CASES, id=layout, marks=pytest.mark.slow) for layout in LAYOUTS),
    ],
)
def test_gradients_equal_one_process(layout, names, tiny, tmp_path):
    trial = Trial(layout, tmp_path)
    for case in cases_under(layout, names, tiny):
        trial.expect_same_gradients(case)
    trial.run()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_objective_follows_one_process_and_resumes(layout, tiny, tmp_path):
    trial = Trial(layout, tmp_path)
    for case in cases_under(layout, CASES, tiny):
        for optimizer in OPTIMIZERS if case.name in ("causal", "masked", "electra") else OPTIMIZERS[:1]:
            trial.expect_same_losses(case, optimizer)
        trial.expect_exact_resume(case)
    trial.run()


def test_a_language_model_in_shards_follows_one_process_and_resumes(tiny, tmp_path):
    trial, case = Trial("shards", tmp_path), case_named("causal", tiny)
    trial.expect_same_losses(case, "muon")
    trial.expect_same_losses(case, "lamb")
    trial.expect_exact_resume(case)
    trial.run()
