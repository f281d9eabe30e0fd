"""The test matrix under each parallel layout, on real ranks."""

import pytest

from etude.testing.layouts import LAYOUTS, LayoutCheck

from cases import AWKWARD_CASES, CASES, case_named, refuses

# Every case runs under FSDP, and under tensor and context parallelism. The rest run the awkward cases.
FULL = dict.fromkeys(LAYOUTS, AWKWARD_CASES) | {"shards": CASES, "tensor": CASES, "context": CASES}
# So do those that make passes of their own within a step or before it, and exchange what they find.
FULL = {
    layout: dict.fromkeys([*names, "dpo", "reward", "grpo", "embedder"]) for layout, names in FULL.items()
}
QUICK = {
    "replicas": ["SeveralPasses", "xl", "examples", "embedder"],
    "shards": [*AWKWARD_CASES, "distill_causal", "lora", "dpo", "grpo"],
    "tensor": ["electra", "xl", "experts", "lora"],
    "expert": ["electra"],
    "hybrid": ["SeveralPasses"],
    "context": ["xl", "experts"],
}
OPTIMIZERS = ("adamw", "muon", "lamb")


def pairs(names_by_layout):
    return [
        (layout, name)
        for layout, names in names_by_layout.items()
        for name in names
        if not refuses(name, LAYOUTS[layout][1])
    ]


@pytest.mark.parametrize(("layout", "name"), pairs(QUICK))
def test_gradients_equal_one_process(layout, name, tiny, tmp_path):
    trial = LayoutCheck(layout, tmp_path)
    trial.expect_same_gradients(case_named(name, tiny))
    trial.run()


def test_a_language_model_under_fsdp_follows_one_process_and_resumes(tiny, tmp_path):
    trial, case = LayoutCheck("shards", tmp_path), case_named("causal", tiny)
    trial.expect_same_losses(case, "muon")
    trial.expect_same_losses(case, "lamb")
    trial.expect_exact_resume(case)
    trial.run()


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "name"), pairs(FULL))
def test_a_case_follows_one_process_and_resumes(layout, name, tiny, tmp_path):
    trial, case = LayoutCheck(layout, tmp_path), case_named(name, tiny)
    if name not in QUICK.get(layout, ()):
        trial.expect_same_gradients(case)
    for optimizer in OPTIMIZERS if name in ("causal", "masked", "electra") else OPTIMIZERS[:1]:
        trial.expect_same_losses(case, optimizer)
    trial.expect_exact_resume(case)
    trial.run()
