"""The objectives of the test matrix. A built-in one joins by being registered."""

import pytest

from etude.objectives.registry import BUILT_IN

from support import learning_record, saved

TOYS = [f"toy_objectives:{name}" for name in ("TwoNetworks", "CarriedState", "SeveralPasses")]
CASES = {name.rpartition(":")[2]: ("gpt", {"objective.name": name}) for name in [*BUILT_IN, *TOYS]}
CASES["causal-gpt2"] = ("gpt2", {})
CASES["masked"] = ("bert", {"objective.mask_unit": "ngram", "objective.pairs": "sentence_order"})
CASES["electra"] = ("electra", {"objective.generator_width": 0.5, "objective.discriminator_weight": 2})
CASES["experts"] = ("gpt", {"model.experts": 4, "model.expert_capacity": 0.75})
# The classic start has no zero matrices, which would hide errors upstream of them.
COMMON = {"model.init": "classic", "model.dropout": 0, "data.test": 0.05}
DROPOUT = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
# After one step at a rate of zero, AdamW's and Muon's first moments are a multiple of the gradient.
ONE_GRADIENT = {"train.steps": 1, "optim.lr": 0, "optim.clip": 0}


def gradients(result):
    return {name: value for name, value in saved(result, "optimizer").items() if not name.endswith("square")}


def assert_same_figures(actual, expected, tolerance):
    for got, wanted in zip(learning_record(actual), learning_record(expected), strict=True):
        assert got == pytest.approx(wanted, rel=tolerance)
